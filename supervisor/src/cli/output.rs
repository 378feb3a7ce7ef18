//! `output`.

use std::io::{self, IsTerminal, Write};

use serde::Serialize;
use subvisor_protocol::messages::{OutputQuery, Page, Target};
use subvisor_protocol::units::parse_size;
use subvisor_protocol::{Kind, RunId, Status};

use super::{Context, Failure, Outcome, print};

#[derive(clap::Args)]
#[command(after_help = "While an agent runs, this is its text so far. Its answer begins anew at offset 0.

Example:
  subvisor output --follow t-k3f9q2")]
pub struct Args {
    /// The task, or the beginning of its id
    id: String,
    /// Its standard error instead
    #[arg(long)]
    stderr: bool,
    /// Begin at this byte
    #[arg(long, value_name = "N", default_value = "0", value_parser = parse_size, allow_negative_numbers = true)]
    offset: u64,
    /// Print at most this much, ending on a whole character
    #[arg(long, value_name = "N", value_parser = parse_size, allow_negative_numbers = true)]
    max_bytes: Option<u64>,
    /// Go on until the task ends
    #[arg(long, short)]
    follow: bool,
    /// An earlier run of a task that was continued
    #[arg(long, value_name = "N")]
    run: Option<u32>,
}

/// The fields that follow a JSON object's `content`.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Position {
    next_offset: u64,
    total_bytes: u64,
    dropped_bytes: u64,
    status: Status,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    is_answer: bool,
}

/// Prints its `content` as that comes, so that a log need not fit into memory.
#[derive(Default)]
struct Object {
    is_open: bool,
}

impl Object {
    fn add(&mut self, content: &[u8]) -> io::Result<()> {
        let quoted = serde_json::to_string(&String::from_utf8_lossy(content))?;
        let opening = if std::mem::replace(&mut self.is_open, true) { "" } else { r#"{"content":""# };
        print::bytes([opening, &quoted[1..quoted.len() - 1]].concat())
    }

    fn close(&mut self, page: &Page) -> io::Result<()> {
        let Page { total_bytes, dropped_bytes, status, is_answer, .. } = *page;
        let position =
            Position { next_offset: page.next_offset(), total_bytes, dropped_bytes, status, is_answer };
        self.is_open = false;
        print::line(serde_json::to_string(&position)?.replacen('{', "\",", 1))
    }
}

impl Drop for Object {
    /// The error that has cut it short gets a line of its own.
    fn drop(&mut self) {
        if self.is_open {
            let _ = print::line("");
        }
    }
}

impl Args {
    pub async fn run(self, context: &Context) -> Outcome {
        let target = Target { task: context.client.resolve(&self.id).await?, run: self.run };
        let Self { stderr, offset, follow, .. } = self;
        let query =
            OutputQuery { target, stderr, offset, max_bytes: self.max_bytes.unwrap_or(u64::MAX), follow };
        // Only on a terminal does the kind matter enough for a call of its own.
        let kind = match io::stdout().is_terminal() {
            true => context.client.show(target).await?.task.record.kind,
            false => Kind::Command,
        };
        // Compilers write only to stderr, and would seem to be silent.
        if io::stdout().is_terminal() && kind == Kind::Command && !stderr && !context.json {
            let other = OutputQuery { target, stderr: true, offset: 0, max_bytes: 1, follow: false };
            if context
                .client
                .output(other)
                .await
                .is_ok_and(|page| page.total_bytes > 0 || follow && !page.status.is_terminal())
            {
                print::note("this is its standard output; --stderr gives its standard error");
            }
        }
        let mut object = Object::default();
        let last = read(context, query, |content, page| match (context.json, follow) {
            (false, _) => print::output(kind, content),
            (true, true) => object.add(content).and_then(|()| object.close(page)),
            (true, false) => object.add(content),
        })
        .await?;
        match (context.json, follow) {
            (false, _) => print::end_line(&last.content.0, false)?,
            (true, true) => {}
            (true, false) => object.close(&last)?,
        }
        Ok(0)
    }
}

pub async fn print_whole(context: &Context, run: RunId, kind: Kind) -> Result<(), Failure> {
    let query =
        |stderr| OutputQuery { target: run.into(), stderr, offset: 0, max_bytes: u64::MAX, follow: false };
    let last = read(context, query(false), |content, _| print::output(kind, content)).await?;
    if kind == Kind::Command {
        read(context, query(true), |content, _| print::Stream(io::stderr()).write_all(content)).await?;
    }
    Ok(print::end_line(&last.content.0, false)?)
}

/// Pages through a stream, with a line in place of what was dropped, and gives the last page.
async fn read(
    context: &Context,
    mut query: OutputQuery,
    mut emit: impl FnMut(&[u8], &Page) -> io::Result<()>,
) -> Result<Page, Failure> {
    let is_bounded = query.max_bytes != u64::MAX;
    let (mut previous, mut end) = (None::<Page>, u64::MAX);
    loop {
        // The first call does not wait, so that it shows whether the offset is one into an agent's text.
        let follow = query.follow && (previous.is_some() || query.offset == 0);
        let mut page = context.client.output(OutputQuery { follow, ..query }).await?;
        query.target = page.run.into();
        // The supervisor gives at least one character, so that small pages get anywhere.
        if query.max_bytes == 0 {
            page.content.0.clear();
        }
        let gap = page.offset.saturating_sub(query.offset);
        match previous {
            // An agent's answer follows its text so far, and has offsets of its own.
            Some(text) if page.is_answer && !text.is_answer => {
                if !query.follow {
                    return Ok(text);
                }
                let is_open = !context.json && text.content.0.last().is_some_and(|&last| last != b'\n');
                is_open.then(|| print::bytes("\n")).transpose()?;
                page.content.0.clear();
                (query.offset, previous) = (0, Some(page));
                continue;
            }
            // A page that was asked for by size holds nothing but the stream's own bytes.
            Some(head)
                if is_bounded
                    && (gap > 0 && !query.follow || page.content.0.len() as u64 > query.max_bytes) =>
            {
                return Ok(head);
            }
            _ if gap > 0 && !is_bounded => {
                emit(&[format!("\n[… {gap} bytes dropped …]\n").as_bytes(), &page.content.0].concat(), &page)?
            }
            _ => emit(&page.content.0, &page)?,
        }
        query.offset = page.next_offset().max(query.offset);
        query.max_bytes =
            if is_bounded { query.max_bytes.saturating_sub(page.content.0.len() as u64) } else { u64::MAX };
        // Without --follow it ends where the stream stood at first, however fast that grows.
        if page.status.is_terminal() || !query.follow {
            end = end.min(page.total_bytes);
        }
        if query.offset >= end || query.max_bytes == 0 || page.content.0.is_empty() && !query.follow {
            return Ok(page);
        }
        previous = Some(page);
    }
}
