# Values of a class's keys. The chart and the sidecar's parser are both tested against this table, so that they agree.
csi-outrigger.io/delete-after:
  good:
    - "7d"
    - "90m"
    - "72h"
    - "1d12h"
    - " 7d "
    - "0"
    - "0d"
    - "1.5h"
    - "+5m"
    - "1h30m"
    - ".5s"
    - "1µs"
    - "65535d"
    - "1d0"
    - "-0s"
    - "2562047h"
  bad:
    - "3days"
    - ""
    - "7"
    - "d"
    - "1w"
    - "1.5d"
    - "-1h"
    - "1d-1h"
    - "12h1d"
    - "7D"
    - "7 d"
    - "65536d"
    - "+1d"
    - "2562048h"
    - "65535d2562047h"
    - "1d5"
    - ".h"
    - "99999999999999999999d"
csi-outrigger.io/trash-limit:
  good: ["500Gi", "", " 1T ", "0", "1.5Ti", "1e9", "+5k", "100m"]
  bad: ["500GB", "500gi", "lots", "-1Gi", "5 Gi", "1K", "1e"]
csi-outrigger.io/recover:
  good: ["auto", "", "Retain", " delete "]
  bad: ["keep", "true"]
csi-outrigger.io/provisioning:
  good: ["true", "false", "0", " F ", "TRUE"]
  bad: ["no", "", "tRUE"]
csi-outrigger.io/place-with-source:
  good: ["true", "false"]
  bad: ["yes", ""]
csi-outrigger.io/zones:
  good: ["a", "a, b", " a,b\n"]
  bad: ["", "a,,b", "a b", "a,"]
csi-outrigger.io/zone-key:
  good: ["example.com/zone", " zone ", "topology.kubernetes.io/zone", "A_b.c"]
  bad:
    - ""
    - "a b"
    - "a/b/c"
    - "Example.com/zone"
    - "/zone"
    - "zone-"
    - "zzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzz"
    - "dddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddd/zone"
csi-outrigger.io/pv-labels:
  good: ["team", "", " ", "a, example.com/*", "*"]
  bad: ["a*b", "a**", "a b", "a,"]
csi-outrigger.io/pv-annotations:
  good: ["team, cost*", ""]
  bad: ["*a", ",a"]
csi-outrigger.io/param.tag:
  good:
    - ""
    - "plain $5"
    - "${pvc.name}-${pv.name}"
    - "${pvc.namespace}/${class.name}"
    - "${pvc.labels['a/b']:-none}"
    - "${namespace.annotations['a']}"
    - "${namespace.labels['a']:-}"
    - "${pvc.annotations['a']:-{{ $}"
    - "$${anything"
    - "$$${x}"
    - "${pvc.name:-a:-b}"
  bad:
    - "${pvc.nam}"
    - "${pvc.name"
    - "${}"
    - "${pvc.labels}"
    - "${pvc.labels[\"a\"]}"
    - "${pvc.labels['']}"
    - "${pvc.labels['a b']}"
    - "${pvc.labels['a:-b']}"
    - "${pvc.name['a']}"
    - "${pvc.name:-${pv.name}}"
    - "${pvc.name}${x}"
csi-outrigger.io/param.:
  bad: ["a"]
csi-outrigger.io/param.csi.storage.k8s.io/fstype:
  bad: ["ext4"]
csi-outrigger.io/param.csi-outrigger.io/zones:
  bad: ["a"]
csi-outrigger.io/mutable.tag:
  good: ["", "team=${pvc.labels['team']:-none}"]
  bad: ["${pvc.nam}"]
csi-outrigger.io/mutable.:
  bad: ["a"]
csi-outrigger.io/mutable.csi.storage.k8s.io/pvc/name:
  bad: ["a"]
csi-outrigger.io/delete-afer:
  bad: ["7d"]
