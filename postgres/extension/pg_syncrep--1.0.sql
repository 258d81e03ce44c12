\echo Use "CREATE EXTENSION pg_syncrep" to load this file. \quit

-- As in pg_stat_replication, anybody may look, and the functions give NULL in place of
-- the details to a role without the privileges of pg_read_all_stats.

CREATE FUNCTION syncrep.get_status(
    OUT policy text, OUT policy_version bigint,
    OUT enforced boolean, OUT established boolean, OUT problem text)
RETURNS SETOF record ROWS 1
LANGUAGE c VOLATILE PARALLEL SAFE AS 'MODULE_PATHNAME', 'status_wrapper';

CREATE FUNCTION syncrep.get_standbys(
    OUT pid integer, OUT application_name text, OUT kind text, OUT state text,
    OUT write_lsn pg_lsn, OUT flush_lsn pg_lsn, OUT replay_lsn pg_lsn,
    OUT voting boolean, OUT sync_priority integer, OUT sync_state text)
RETURNS SETOF record ROWS 10
LANGUAGE c VOLATILE PARALLEL SAFE AS 'MODULE_PATHNAME', 'standbys_wrapper';

CREATE FUNCTION syncrep.get_levels(
    OUT level text, OUT confirmed_lsn pg_lsn, OUT has_quorum boolean,
    OUT waiting bigint, OUT why_waiting text)
RETURNS SETOF record ROWS 3
LANGUAGE c VOLATILE PARALLEL SAFE AS 'MODULE_PATHNAME', 'levels_wrapper';

CREATE FUNCTION syncrep.lint(policy text DEFAULT NULL)
RETURNS SETOF text ROWS 10
LANGUAGE c VOLATILE PARALLEL SAFE AS 'MODULE_PATHNAME', 'lint_wrapper';

-- Not parallel safe: a worker would not know of this session's last commit.
CREATE FUNCTION syncrep.wait(timeout interval, level text DEFAULT 'flush', lsn pg_lsn DEFAULT NULL)
RETURNS boolean
LANGUAGE c VOLATILE AS 'MODULE_PATHNAME', 'wait_wrapper';

CREATE VIEW syncrep.status AS SELECT * FROM syncrep.get_status();
CREATE VIEW syncrep.standbys AS SELECT * FROM syncrep.get_standbys();
CREATE VIEW syncrep.levels AS SELECT * FROM syncrep.get_levels();

GRANT USAGE ON SCHEMA syncrep TO PUBLIC;
GRANT SELECT ON syncrep.status, syncrep.standbys, syncrep.levels TO PUBLIC;

COMMENT ON VIEW syncrep.status IS 'The policy in force, and whether commits wait for it';
COMMENT ON VIEW syncrep.standbys IS 'Each streaming standby, and its role under the policy';
COMMENT ON VIEW syncrep.levels IS 'What is confirmed at each level, and why commits wait';
COMMENT ON FUNCTION syncrep.lint IS 'Warnings about a policy, or about the one in force';
COMMENT ON FUNCTION syncrep.wait IS 'Whether the policy confirms the commits so far, or a position, within the timeout';
