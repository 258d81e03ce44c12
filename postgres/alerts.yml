# Prometheus's rules for the metrics of `syncrepctl status --prometheus` and of `syncrep-relay run --metrics`.
# See postgres/docs/syncrepctl.md. Take them at least once a minute.
groups:
  - name: syncrep-postgres
    rules:
      # A standby that hangs stays connected, so only the commits that wait for it give it away.
      - alert: PostgresQuorumLost
        expr: >
          (syncrep_policy_bypassed == 0 and ignoring (level) (
            syncrep_quorum{level="flush"} == 0
            or (changes(syncrep_confirmed_bytes{level="flush"}[150s]) == 0 and ignoring (level) syncrep_commits_waiting > 0)
          ))
          or syncrep_relay_ready == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "Commits wait for standbys that are away or hang. The status says which. ({{ $labels.instance }})"

      - alert: PostgresNoRedundancy
        expr: syncrep_standbys_without_spare > 0 and syncrep_policy_bypassed == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "A standby is away, and the loss of one more would stop commits. ({{ $labels.instance }})"

      - alert: PostgresPolicyBypassed
        expr: >
          syncrep_policy_bypassed == 1
          or (syncrep_relay_primary_waits == 0 and syncrep_relay_upstream_streaming == 1)
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "Commits are acknowledged without waiting for the policy. ({{ $labels.instance }})"

      - alert: PostgresPrimaryUnseen
        expr: >
          (max_over_time(syncrep_policy_bypassed[1d]) unless syncrep_policy_bypassed)
          or (max_over_time(syncrep_relay_ready[1d]) unless syncrep_relay_ready)
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "There are no metrics: there is no primary, or it cannot be asked. ({{ $labels.instance }})"
