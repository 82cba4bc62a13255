{{- /* Checks that the schema cannot make, or cannot explain. This file renders nothing. */ -}}
{{- $on := include "outrigger.features" . | fromYaml -}}
{{- $v := .Values -}}
{{- if not $v.driver.name -}}
  {{- fail "driver.name is required: the name that your CSI driver reports, as in --set driver.name=csi.example.com" -}}
{{- end -}}
{{- if and $v.capacity.enabled (not $v.provisioner.enabled) -}}
  {{- fail "capacity.enabled needs provisioner.enabled: the provisioner publishes capacity" -}}
{{- end -}}
{{- if and $on.perNode $v.recycler.enabled -}}
  {{- fail "recycler.enabled needs mode=Deployment: in a DaemonSet every node would wipe the same volume. Run the recycler in a release of its own" -}}
{{- end -}}
{{- if not $on.roles -}}
  {{- fail "no role is enabled. Set provisioner.enabled, attacher.enabled (not in a DaemonSet) or recycler.enabled" -}}
{{- end -}}
{{- if and $on.perNode $v.capacity.enabled (gt (int $on.ownerLevel) 1) -}}
  {{- fail "capacity.ownerLevel=2 means a Deployment, but mode is DaemonSet. Use 1, or leave it unset" -}}
{{- end -}}
{{- if and ($v.liveness).enabled $v.http.enabled (eq (int ($v.liveness).port) (int $v.http.port)) -}}
  {{- fail "liveness.port and http.port are the same. Give each its own: the first restarts the driver, and the second the sidecar" -}}
{{- end -}}
{{- if and $v.podMonitor.enabled (not $v.http.enabled) -}}
  {{- fail "podMonitor.enabled needs http.enabled: there would be no port to scrape" -}}
{{- end -}}
{{- if and $v.alerts.enabled (not (or $v.podMonitor.enabled $v.alerts.selector)) -}}
  {{- fail "alerts.enabled needs to know which series are this release's. Set podMonitor.enabled, or alerts.selector if you scrape in another way" -}}
{{- end -}}
{{- if $v.embedded -}}
  {{- if and $v.podMonitor.enabled (not $v.podMonitor.podLabels) -}}
    {{- fail "podMonitor.podLabels is required with embedded=true: the labels of the parent chart's pods" -}}
  {{- end -}}
{{- else -}}
  {{- if not $v.driver.image -}}
    {{- fail "driver.image is required: the image of your CSI driver, as in --set driver.image=example.com/csi-driver:1.0" -}}
  {{- end -}}
  {{- if and (not $on.perNode) (not $on.elected) (gt (int $v.replicas) 1) -}}
    {{- fail "leaderElection.enabled=false needs replicas=1: without election every replica would call the driver" -}}
  {{- end -}}
  {{- if not (or $v.serviceAccount.create $v.serviceAccount.name) -}}
    {{- fail "serviceAccount.create=false needs serviceAccount.name: the existing ServiceAccount to use" -}}
  {{- end -}}
{{- end -}}
{{- $mistakes := "" -}}
{{- $keys := list "delete-after" "mutable.NAME" "param.NAME" "place-with-source" "provisioning" "pv-annotations" "pv-labels" "recover" "trash-limit" "zone-key" "zones" -}}
{{- range $v.storageClasses -}}
  {{- $mistakes = print $mistakes (include "outrigger.classMistakes" (list "StorageClass" . $keys)) -}}
{{- end -}}
{{- range $v.volumeSnapshotClasses -}}
  {{- $mistakes = print $mistakes (include "outrigger.classMistakes" (list "VolumeSnapshotClass" . (list "delete-after"))) -}}
{{- end -}}
{{- with $mistakes -}}
  {{- fail (print "correct these classes in the values:" .) -}}
{{- end -}}
