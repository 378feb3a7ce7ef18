-- Version 1. A later version adds a file and never edits this one.

CREATE TABLE meta (name TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID;

-- `run` is the task's serial number times 2^24, plus the number of the run. The last four columns
-- are JSON, with the large one at the end so that a scan does not read it.
CREATE TABLE runs (
    run       INTEGER PRIMARY KEY,
    task      TEXT NOT NULL,
    session   TEXT NOT NULL,
    status    TEXT NOT NULL,
    latest    INTEGER NOT NULL DEFAULT 1,
    delivered INTEGER NOT NULL DEFAULT 0,
    ended_at  INTEGER,
    call      INTEGER,
    key       TEXT,
    log_bytes INTEGER NOT NULL,
    record    TEXT NOT NULL,
    plan      TEXT NOT NULL,
    state     TEXT NOT NULL,
    result    TEXT
);
CREATE INDEX runs_by_task ON runs (task);
CREATE INDEX runs_by_end ON runs (ended_at);
CREATE INDEX runs_by_call ON runs (call);
CREATE INDEX runs_by_key ON runs (session, key) WHERE key IS NOT NULL;
CREATE INDEX runs_with_logs ON runs (ended_at, log_bytes) WHERE log_bytes > 0;

CREATE TABLE events (seq INTEGER PRIMARY KEY, at INTEGER NOT NULL, run INTEGER NOT NULL, kind TEXT NOT NULL);
CREATE INDEX events_by_run ON events (run);

-- Results that a turn is owed.
CREATE TABLE debts (run INTEGER PRIMARY KEY, debt TEXT NOT NULL);
CREATE TABLE sessions (name TEXT PRIMARY KEY, state TEXT NOT NULL) WITHOUT ROWID;
CREATE TABLE batches (call INTEGER PRIMARY KEY, state TEXT NOT NULL);
