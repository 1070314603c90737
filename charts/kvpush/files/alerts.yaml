# Each rule is one query that always has data, and a threshold. The labels namespace and resource come from the chart's
# PodMonitors.
groups:
  - name: kvpush
    rules:
      - alert: KVPushNotServing
        expr: max by (namespace, resource) (kvpush_resource_down) == 1
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.resource }} cannot serve requests. Its status says why."
      - alert: KVPushServerErrors
        expr: >-
          sum by (namespace, resource) (rate(kvpush_router_server_errors_total[2m]))
          / sum by (namespace, resource) (rate(kvpush_router_requests_total[2m])) > 0.02
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.resource }} answers over 2% of its requests with a 5xx."
      - alert: KVPushLowGoodput
        expr: >-
          sum by (namespace, resource) (rate(kvpush_router_results_total{result=~"late|shed"}[5m]))
          / sum by (namespace, resource) (rate(kvpush_router_results_total{result=~"good|late|shed"}[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.resource }} sheds, or is late with, over 10% of its requests."
      - alert: KVPushBrokenStreams
        expr: sum by (namespace, resource) (increase(kvpush_router_broken_streams_total[15m])) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.resource }} has cut answers short. The routers' logs say why."
      - alert: KVPushRestarts
        expr: >-
          max by (namespace, resource) (kvpush_resource_restarts_total)
          - min by (namespace, resource) (min_over_time(kvpush_resource_restarts_total[30m])) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.resource }} has had a crash or a restart. Its status has the cause."
      - alert: KVPushSlowPair
        expr: max by (namespace, resource) (kvpush_resource_pairs{state="slow"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.resource }} has slow pairs. `kvpush status` shows which."
      - alert: KVPushFailingPair
        expr: max by (namespace, resource) (kvpush_resource_pairs{state="failing"}) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.resource }} has failing pairs. `kvpush status` shows which."
      - alert: KVPushTransferUnhealthy
        expr: max by (namespace, resource, reason) (kvpush_resource_condition{type="TransferHealthy"}) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.resource }}: {{ $labels.reason }}. Its status says what to do."
      - alert: KVPushFallbacks
        expr: >-
          sum by (namespace, resource) (rate(kvpush_router_fallbacks_total[5m]))
          / sum by (namespace, resource) (rate(kvpush_router_requests_total[5m])) > 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.resource }} serves over 5% of its requests with no working pair."
      - alert: KVPushQuarantinedKV
        expr: max by (namespace, resource) (kvpush_resource_restarts_due{reason="QuarantineRestart"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.resource }} holds much KV for a silent peer, and waits for a restart."
      - alert: KVPushRolloutStuck
        expr: max by (namespace, resource) (kvpush_resource_condition{type="Progressing"}) == 1
        for: 2h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.resource }} has been changing for two hours."
      - alert: KVPushDegraded
        expr: max by (namespace, resource, reason) (kvpush_resource_condition{type="Degraded"}) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.resource }}: {{ $labels.reason }}. Its status says what to do."
      - alert: KVPushOperatorDown
        expr: (sum(kvpush_operator_leader) or vector(0)) < 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No kvpush operator leads. Serving goes on, but edits and rebalancing wait.
