# templates/prometheusrule.yaml makes rules of these. SELECTOR becomes the release's
# label matchers, and "needs" names an entry of the template "outrigger.features".
# `make generate` copies the alerts to docs/metrics.md. A "note" is only for that page.
- alert: OutriggerAbsent
  expr: absent(outrigger_build_info{SELECTOR})
  for: 10m
  severity: critical
  summary: No Outrigger of this driver is being scraped.
  runbook: Check that the pods run and that Prometheus has them as targets. A pod that exits at start gives the reason in its last log line.

- alert: OutriggerDriverDown
  expr: outrigger_driver_up{SELECTOR} == 0
  for: 5m
  severity: warning
  summary: The CSI driver in pod {{ $labels.pod }} does not answer.
  note: That pod gives up its Leases, so a healthy standby carries on.
  runbook: Read the log of the driver's container in that pod, then the sidecar's, which says why the socket cannot be used.

- alert: OutriggerRoleOff
  expr: max by (role) (outrigger_role_off{SELECTOR}) == 1
  for: 5m
  severity: critical
  summary: The {{ $labels.role }} is off, because it lacks a permission.
  runbook: Add the RBAC rules that the sidecar's log names. The role then starts by itself.

- alert: OutriggerNoLeader
  needs: elected
  expr: max by (name) (leader_election_master_status{SELECTOR}) == 0
  for: 5m
  severity: critical
  summary: No Outrigger holds the Lease {{ $labels.name }}.
  runbook: Run "kubectl outrigger status". Either the driver is down in every pod, the API server is out of reach, or another sidecar holds the Lease.

- alert: OutriggerWorkStuck
  expr: max by (name) (outrigger_queue_oldest_age_seconds{SELECTOR}) > 900
  for: 5m
  severity: warning
  summary: An object in the queue {{ $labels.name }} has been waiting or failing for {{ $value | humanizeDuration }}.
  note: One tenant's bad claim is enough.
  runbook: Run "kubectl outrigger status" to find the object, and "kubectl outrigger explain" on it for the cause and the fix.

- alert: OutriggerDriverErrors
  expr: >-
    sum by (method_name) (rate(csi_sidecar_operations_seconds_count{SELECTOR, grpc_status_code!~"OK|Aborted"}[15m]))
    / sum by (method_name) (rate(csi_sidecar_operations_seconds_count{SELECTOR}[15m])) > 0.5
  for: 15m
  severity: warning
  summary: Most calls of {{ $labels.method_name }} fail.
  note: Aborted does not count, since some drivers answer so while they work. Where it lasts, OutriggerWorkStuck fires.
  runbook: Run "kubectl get events -A --field-selector type=Warning" for the driver's words, then check the backend, its quota and its credentials.

- alert: OutriggerUnmountAwaited
  needs: attacher
  expr: outrigger_unmount_wait_oldest_age_seconds{SELECTOR} > 600
  severity: warning
  summary: A detach has waited {{ $value | humanizeDuration }} for its node to unmount the volume.
  runbook: Run "kubectl outrigger status" to find the attachment, and stop the pod that uses its volume. Forcing the detach of a mounted volume can corrupt its data.

- alert: OutriggerJournalOff
  needs: journal
  expr: outrigger_journal_enabled{SELECTOR} == 0
  for: 15m
  severity: warning
  summary: Pod {{ $labels.pod }} provisions without the journal, so a crash can leak a volume.
  note: The journal is where Outrigger saves each request before it calls the driver. `journal.mode=auto` lets it run without.
  runbook: Grant the rule that the sidecar's log prints at start, and restart the pod.

- alert: OutriggerJournalUnusable
  needs: journal
  expr: outrigger_journal_usable{SELECTOR} == 0 and outrigger_journal_enabled{SELECTOR} == 1
  for: 5m
  severity: critical
  summary: Pod {{ $labels.pod }} cannot read or write its journal, so no volume is created.
  runbook: Read the sidecar's log for the cause, such as RBAC, a quota on ConfigMaps or a newer format. Do not delete the journal, as the requests that it holds are the only trace of half-made volumes.

- alert: OutriggerJournalFilling
  needs: journal
  expr: outrigger_journal_size_bytes{SELECTOR} > 0.8 * outrigger_journal_limit_bytes{SELECTOR}
  for: 15m
  severity: warning
  summary: The journal of pod {{ $labels.pod }} is over 80% full. New claims wait once it is full.
  runbook: Run "kubectl outrigger status" for the open records, which are unfinished requests, and fix the class or the backend that makes them fail.

- alert: OutriggerVolumeUnsettled
  needs: journal
  expr: outrigger_journal_oldest_record_age_seconds{SELECTOR} > 1800
  for: 5m
  severity: warning
  summary: A volume has been neither created nor ruled out for {{ $value | humanizeDuration }}.
  runbook: Run "kubectl outrigger status" for the unfinished request and its claim. Get the driver to answer CreateVolume before Outrigger gives the request up.

- alert: OutriggerVolumeGivenUp
  needs: journal
  expr: increase(outrigger_volumes_given_up_total{SELECTOR}[1h]) > 0
  severity: warning
  summary: Outrigger gave up on a volume that may exist in the backend.
  runbook: Take the volume's name from the VolumeGivenUp event or the sidecar's log, look for it in the backend, and delete it there.

- alert: OutriggerRival
  needs: journal
  expr: increase(outrigger_rival_volumes_total{SELECTOR}[1h]) > 0
  severity: critical
  summary: Another process provisions or deletes this driver's volumes.
  runbook: Run "kubectl outrigger doctor" to find the other sidecar, and remove it. Upstream's ignores delete-after.

- alert: OutriggerTrashFull
  needs: provisioner.enabled
  expr: increase(outrigger_trash_limit_refusals_total{SELECTOR}[15m]) > 0
  for: 15m
  severity: warning
  summary: New claims wait because their namespace has too much in the trash.
  runbook: Run "kubectl outrigger trash list -A", and find out why that namespace deletes so many claims. Purge what it does not need, or raise the class's trash-limit.

- alert: OutriggerStorageMissing
  needs: auditor
  expr: outrigger_audit_findings{SELECTOR, kind=~"Missing.*"} > 0
  severity: critical
  summary: The backend lacks the storage of {{ $value }} objects ({{ $labels.kind }}).
  runbook: Run "kubectl outrigger audit" for their handles, and look for them in the backend. Restore what is gone from a backup.

- alert: OutriggerBackendDiffers
  needs: auditor
  expr: outrigger_audit_findings{SELECTOR, kind!~"Missing.*"} > 0
  for: 1h
  severity: warning
  summary: The audit has {{ $value }} findings of the kind {{ $labels.kind }}.
  runbook: Run "kubectl outrigger audit". Adopt what is this cluster's, and mark what is another's with --ignore.

- alert: OutriggerAuditFailing
  needs: auditor
  expr: outrigger_audit_failing{SELECTOR} == 1
  for: 3h
  severity: warning
  summary: The audit concludes nothing.
  runbook: Run "kubectl outrigger audit", or read the sidecar's log, for the reason.

- alert: OutriggerVolumeUnhealthy
  needs: healthmonitor
  expr: outrigger_unhealthy_volumes{SELECTOR} > 0
  for: 5m
  severity: warning
  summary: The driver reports {{ $value }} volumes as {{ $labels.status }}.
  note: Only a driver that reports health has this metric.
  runbook: Run "kubectl get events -A --field-selector reason=VolumeConditionAbnormal" for the claims and the driver's words. Back up their data if you can, and do not delete the claims.

- alert: OutriggerHealthCheckFailing
  needs: healthmonitor
  expr: outrigger_health_check_failing{SELECTOR} == 1
  for: 1h
  severity: warning
  summary: Asking the driver for its volumes' health fails, so a problem can go unseen.
  note: Only a driver that reports health has this metric.
  runbook: Read the sidecar's log for the driver's error, then check the backend.
