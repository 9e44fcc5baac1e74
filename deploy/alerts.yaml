# Example Prometheus rules for Slipway's workers. See docs/reference/monitoring.md.
groups:
  - name: slipway
    rules:
      - alert: SlipwayOperationFailed
        expr: max by (kind, member) (slipway_resources{phase="Failed"}) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "A resource of kind {{ $labels.kind }} has failed and waits for a person. Run: slipway list"
      - alert: SlipwayOperationStuck
        expr: max by (kind, member) (slipway_stalled_seconds) > 1800
        labels: {severity: warning}
        annotations:
          summary: "A resource of kind {{ $labels.kind }} has made no progress for 30 minutes. Run: slipway list"
      - alert: SlipwayWorkflowTasksFailing
        # Put your own task queue here, if it is not the default.
        # The counter appears with the first failure, which increase() alone would miss.
        expr: >-
          increase(temporal_workflow_task_execution_failed{task_queue="slipway"}[15m]) > 0
          or (temporal_workflow_task_execution_failed{task_queue="slipway"}
          unless temporal_workflow_task_execution_failed{task_queue="slipway"} offset 15m)
        labels: {severity: critical}
        annotations:
          summary: "A worker cannot run {{ $labels.workflow_type }} workflows. If it was just upgraded, roll it back."
      - alert: SlipwayWorkerSilent
        expr: >-
          absent(slipway_worker_heartbeat_timestamp_seconds)
          or time() - max(slipway_worker_heartbeat_timestamp_seconds) > 120
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No Slipway worker is alive, so nothing moves on. Check its pods and their logs.
      - alert: SlipwayCertificatesExpireSoon
        # Zero means that no MaintenancePolicy has read any.
        expr: min by (member) (slipway_certificate_expiry_timestamp_seconds > 0) - time() < 7 * 86400
        for: 1h
        labels: {severity: critical}
        annotations:
          summary: "A control plane certificate expires in less than 7 days. Run: slipway list maintenancepolicies"
