# Prometheus's rules for the metrics of `ClusterStatus::metrics`. Scrape every node. See monitoring.md.
groups:
  - name: syncrep
    rules:
      # A primary that is cut off may not know that another has taken over, so only the latest term counts.
      - record: syncrep_cluster:current_primary
        expr: >
          syncrep_cluster_is_primary == 1
          and on (log, node) syncrep_cluster_term == on (log) group_left max by (log) (syncrep_cluster_term)

      - alert: SyncrepNoPrimary
        expr: max by (log) (syncrep_cluster_term) unless on (log) syncrep_cluster:current_primary
        for: 30s
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.log }} has no primary. Each node's status says why it cannot take over."

      - alert: SyncrepQuorumLost
        expr: syncrep_cluster_condition{condition="no_quorum"} == 1 and on (log, node) syncrep_cluster:current_primary
        for: 30s
        labels: { severity: critical }
        annotations:
          summary: "Commits to {{ $labels.log }} wait for standbys that do not answer {{ $labels.node }}."

      - alert: SyncrepCommitsStalled
        expr: >
          syncrep_cluster_condition{condition!~"committing|no_quorum"} == 1
          and on (log, node) syncrep_cluster:current_primary
        for: 30s
        labels: { severity: critical }
        annotations:
          summary: "Commits to {{ $labels.log }} wait on {{ $labels.node }}: {{ $labels.condition }}."

      - alert: SyncrepClusterUnseen
        expr: max by (log) (max_over_time(syncrep_cluster_term[1d])) unless on (log) syncrep_cluster_term
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "No node of {{ $labels.log }} gives metrics."

      - alert: SyncrepStoreUnreachable
        expr: syncrep_cluster_store_reachable == 0
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.node }} cannot reach the store of {{ $labels.log }}, so it cannot take over or fall back."

      - alert: SyncrepNoRedundancy
        expr: >
          syncrep_cluster_survivable_losses == 0
          and on (log, node) syncrep_cluster_condition{condition="committing"} == 1
          and on (log, node) syncrep_cluster:current_primary
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The loss of one more node could stop {{ $labels.log }}."

      - alert: SyncrepFallenBack
        expr: syncrep_cluster_fallen_back == 1 and on (log, node) syncrep_cluster:current_primary
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.log }} commits under a fallback policy."

      - alert: SyncrepNodeAbsent
        expr: syncrep_cluster_member_role{role="absent"} == 1 and on (log, node) syncrep_cluster:current_primary
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.member }} does not answer the primary of {{ $labels.log }}."

      - alert: SyncrepNodeLagging
        expr: >
          (syncrep_cluster_member_lag_seconds > 10 or syncrep_cluster_member_apply_lag_bytes > 1e9)
          and on (log, node) syncrep_cluster:current_primary
          unless on (log, node, member) syncrep_cluster_member_role{role="absent"} == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.member }} is far behind the primary of {{ $labels.log }}."

      - alert: SyncrepFailoversRepeat
        expr: max by (log) (changes(syncrep_cluster_term[15m])) >= 6
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.log }} keeps changing its primary."
