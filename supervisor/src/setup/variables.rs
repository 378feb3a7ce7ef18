//! What a child agent needs of the environment, where a host withholds that from its servers.
//! Only names are ever written.

use serde_json::Value;

use super::Host;
use super::file::File;

/// Gemini CLI withholds these; Codex withholds all.
const CREDENTIALS: &str = "
    ANTHROPIC_API_KEY ANTHROPIC_AUTH_TOKEN CLAUDE_CODE_OAUTH_TOKEN ANTHROPIC_FOUNDRY_API_KEY
    OPENAI_API_KEY CODEX_API_KEY AZURE_OPENAI_API_KEY OPENROUTER_API_KEY OPENCODE_API_KEY
    GEMINI_API_KEY GOOGLE_API_KEY GOOGLE_GENERATIVE_AI_API_KEY GOOGLE_APPLICATION_CREDENTIALS GOOGLE_CLOUD_PROJECT
    AWS_ACCESS_KEY_ID AWS_SECRET_ACCESS_KEY AWS_SESSION_TOKEN AWS_BEARER_TOKEN_BEDROCK AWS_DEFAULT_REGION
    SSL_CERT_FILE SSL_CERT_DIR NODE_EXTRA_CA_CERTS";

/// The first two lines let the server find the same home, configuration and session as the hook.
const SETTINGS: &str = "
    SUBVISOR_HOME SUBVISOR_SESSION SUBVISOR_LOG
    XDG_STATE_HOME XDG_CONFIG_HOME XDG_DATA_HOME XDG_CACHE_HOME XDG_RUNTIME_DIR DBUS_SESSION_BUS_ADDRESS
    CLAUDE_CONFIG_DIR ANTHROPIC_BASE_URL ANTHROPIC_MODEL ANTHROPIC_CUSTOM_HEADERS
    CLAUDE_CODE_USE_BEDROCK CLAUDE_CODE_USE_VERTEX CLAUDE_CODE_USE_FOUNDRY AWS_PROFILE AWS_REGION
    ANTHROPIC_VERTEX_PROJECT_ID CLOUD_ML_REGION ANTHROPIC_FOUNDRY_RESOURCE
    CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC DISABLE_TELEMETRY DISABLE_AUTOUPDATER DO_NOT_TRACK
    CODEX_HOME OPENAI_BASE_URL
    GEMINI_CLI_HOME GOOGLE_GEMINI_BASE_URL GOOGLE_GENAI_USE_VERTEXAI GOOGLE_CLOUD_LOCATION
    OPENCODE_CONFIG OPENCODE_CONFIG_DIR OPENCODE_CONFIG_CONTENT
    HTTP_PROXY HTTPS_PROXY ALL_PROXY NO_PROXY http_proxy https_proxy all_proxy no_proxy";

/// Codex leaves out a listed variable that is not set, so all can be listed.
pub fn for_codex() -> Vec<String> {
    SETTINGS.split_whitespace().map(Into::into).chain(credentials()).collect()
}

/// Only those that are set now. Gemini CLI passes a listed variable that is not set as an empty one,
/// which would hide the key in a child's own `.env` file.
pub fn for_gemini() -> Vec<String> {
    credentials().into_iter().filter(|name| std::env::var_os(name).is_some_and(|is| !is.is_empty())).collect()
}

/// The usual ones, and those that the user's own Codex providers name.
fn credentials() -> Vec<String> {
    let mut names: Vec<String> = CREDENTIALS.split_whitespace().map(Into::into).collect();
    let codex = Host::Codex.server_file().and_then(|path| File::read(&path)).ok();
    let providers = codex.as_ref().and_then(|file| file.get(&["model_providers"])).and_then(Value::as_object);
    for name in providers.into_iter().flatten().filter_map(|(_, provider)| provider["env_key"].as_str()) {
        // Some people paste the key itself there.
        let is_name = name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        if is_name && !names.iter().any(|known| known == name) {
            names.push(name.into());
        }
    }
    names
}
