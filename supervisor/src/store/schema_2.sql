-- Version 2: agents' transcripts stand among the events, and a timeline leaves them out.

ALTER TABLE events ADD COLUMN is_transcript INTEGER NOT NULL DEFAULT 0;
-- A session's own history is found without reading the others'.
CREATE INDEX runs_by_session ON runs (session) WHERE session <> 'default';
