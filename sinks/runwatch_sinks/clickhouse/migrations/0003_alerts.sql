-- A resolved alert replaces the firing one, and never the reverse.
CREATE TABLE IF NOT EXISTS _alerts
(
    alert_id String,
    rule LowCardinality(String),
    subject String,
    episode UInt32,
    is_firing Bool,
    fired_us Int64,
    changed_us Int64,
    expires_us Nullable(Int64),
    channels Array(LowCardinality(String)),
    value Float64,
    summary String CODEC(ZSTD(1)),
    agent LowCardinality(String),
    environment LowCardinality(String),
    labels Map(String, String) CODEC(ZSTD(1)),
    run_id String,
    revision UInt8 MATERIALIZED if(is_firing, 1, 2)
)
ENGINE = ReplacingMergeTree(revision)
ORDER BY (subject, alert_id)
SETTINGS index_granularity = 1024, old_parts_lifetime = 1, cleanup_delay_period = 2, cleanup_delay_period_random_add = 1,
    max_cleanup_delay_period = 5, min_compressed_bytes_to_fsync_after_merge = 1;

-- Whatever an alert has to say to a channel and that has no finished row here is the outbox.
CREATE TABLE IF NOT EXISTS _notices
(
    channel LowCardinality(String),
    alert_id String,
    is_firing Bool,
    message_id String,
    is_finished UInt8,
    fired_us Int64
)
ENGINE = ReplacingMergeTree(is_finished)
ORDER BY (channel, alert_id, is_firing)
SETTINGS old_parts_lifetime = 1, cleanup_delay_period = 2, cleanup_delay_period_random_add = 1,
    max_cleanup_delay_period = 5, min_compressed_bytes_to_fsync_after_merge = 1;

-- How far each partition has been stored. Windows end at the slowest.
CREATE TABLE IF NOT EXISTS _clocks (partition UInt16, time_us Int64, listening_since_us Int64)
ENGINE = ReplacingMergeTree(time_us)
ORDER BY partition
SETTINGS old_parts_lifetime = 1, cleanup_delay_period = 2, cleanup_delay_period_random_add = 1,
    max_cleanup_delay_period = 5, min_compressed_bytes_to_fsync_after_merge = 1;

CREATE OR REPLACE VIEW alerts AS
WITH if(is_firing, if(expires_us <= toUnixTimestamp64Micro(now64(6)), expires_us, NULL), changed_us) AS resolved_us
SELECT
    alert_id, rule, agent, run_id,
    if(resolved_us IS NULL, 'firing', 'resolved') AS state,
    fromUnixTimestamp64Micro(fired_us, 'UTC') AS fired_at,
    fromUnixTimestamp64Micro(resolved_us, 'UTC') AS resolved_at,
    value, summary, environment, labels
FROM _alerts FINAL;
