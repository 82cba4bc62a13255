# The stories of docs/undelete.md. For each section with commands, before-ANCHOR brings about its accident,
# and after-ANCHOR checks the data once a block of commands has run.

folder() { # NAMESPACE CLAIM
  local pv
  pv=$(kubectl -n "$1" get pvc "$2" -o jsonpath='{.spec.volumeName}')
  echo "$VOLUMES/$(kubectl get pv "$pv" -o jsonpath='{.spec.csi.volumeHandle}')"
}

bound() { kubectl -n "$1" wait --for=jsonpath='{.status.phase}'=Bound "pvc/$2"; }

# fill makes a claim and writes a text into its volume.
fill() { # NAMESPACE CLAIM CLASS TEXT
  kubectl get namespace "$1" || kubectl create namespace "$1"
  sed -e "s/name: data/name: $2/" -e "s/precious/$3/" test/demo/manifests/data.yaml | kubectl -n "$1" apply -f -
  bound "$1" "$2"
  echo "$4" >"$(folder "$1" "$2")/file"
  folder "$1" "$2" >"$NOTES/$4"
}

holds() { # NAMESPACE CLAIM TEXT
  bound "$1" "$2"
  grep -x "$3" "$(folder "$1" "$2")/file"
}

eventually() {
  for _ in $(seq 300); do
    if "$@"; then return; fi
    sleep 0.2
  done
  "$@"
}

trashed() { kubectl outrigger trash list -n "$1" | grep -w "$2" | grep -v 'not protected'; }
untrashed() { ! kubectl outrigger trash list -n "$1" | grep -w "$2"; }

# lose fills a claim of the protected class, and deletes it.
lose() { # NAMESPACE CLAIM
  fill "$1" "$2" fast "$2"
  kubectl -n "$1" delete pvc "$2"
  eventually trashed "$1" "$2"
}

class() { # NAME POLICY
  kubectl apply -f - <<EOF
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata: {name: $1}
provisioner: demo.csi-outrigger.io
reclaimPolicy: $2
EOF
}

before-get-deleted-data-back() {
  class early Delete
  kubectl annotate storageclass early csi-outrigger.io/delete-after=7d
  fill shop orders early orders
  kubectl -n shop delete pvc orders
}
after-get-deleted-data-back() { holds shop orders orders; }

before-protect-a-class() {
  class fast Delete
  fill shop older fast older
  sed -e 's/: logs/: older/' test/demo/manifests/snapshot.yaml | kubectl -n shop apply -f -
  kubectl -n shop wait --for=jsonpath='{.status.readyToUse}'=true volumesnapshot/monday
}
after-protect-a-class() {
  local pv
  pv=$(kubectl -n shop get pvc older -o jsonpath='{.spec.volumeName}')
  kubectl wait --for=jsonpath='{.metadata.annotations.csi-outrigger\.io/class-delete-after}'=7d "pv/$pv"
}

before-i-deleted-a-namespace-or-a-helm-release() {
  fill blog posts fast posts
  fill blog images fast images
  kubectl delete namespace blog --timeout=60s
  eventually trashed blog posts
  eventually trashed blog images
}
after-i-deleted-a-namespace-or-a-helm-release() { holds blog posts posts && holds blog images images; }

before-a-new-claim-has-taken-the-name() {
  lose shop data-db-0
  fill shop data-db-0 fast newer
}
after-a-new-claim-has-taken-the-name() { holds shop data-db-0 data-db-0 && grep -x newer "$(cat "$NOTES/newer")/file"; }

before-i-want-the-old-data-beside-the-new() {
  lose shop invoices
  fill shop invoices fast new-invoices
}
after-i-want-the-old-data-beside-the-new() { holds shop invoices-old invoices && holds shop invoices new-invoices; }

before-i-deleted-a-pv() {
  fill shop uploads fast uploads
  kubectl delete pv "$(kubectl -n shop get pvc uploads -o jsonpath='{.spec.volumeName}')" --wait=false
}
after-i-deleted-a-pv() {
  holds shop uploads uploads
  test -z "$(kubectl get pv "$(kubectl -n shop get pvc uploads -o jsonpath='{.spec.volumeName}')" -o jsonpath='{.metadata.deletionTimestamp}')"
}

before-i-deleted-a-snapshot() {
  eventually sh -c 'kubectl get volumesnapshotcontents -o yaml | grep delete-after'
  kubectl -n shop delete volumesnapshot monday --timeout=60s
}
after-i-deleted-a-snapshot() {
  sed -e 's/: restored/: from-monday/' test/demo/manifests/restored.yaml | kubectl -n shop apply -f -
  holds shop from-monday older
}

before-it-is-not-in-the-list() {
  class kept Retain
  fill shop logs kept logs
  local pv
  pv=$(kubectl -n shop get pvc logs -o jsonpath='{.spec.volumeName}')
  kubectl -n shop delete pvc logs
  kubectl wait --for=jsonpath='{.status.phase}'=Released "pv/$pv"
}
after-it-is-not-in-the-list() { holds shop logs logs; }

# A pod holds the claim that is to be replaced, until the restore has run out of time.
before-a-restore-was-interrupted() {
  lose shop reports
  fill shop reports fast new-reports
  sed -e 's/claimName: data/claimName: reports/' test/demo/manifests/pod.yaml | kubectl -n shop apply -f -
  if kubectl outrigger restore pvc/reports -n shop --replace --yes --timeout=1s; then return 1; fi
}
after-a-restore-was-interrupted() { trashed shop reports && grep -x reports "$(cat "$NOTES/reports")/file"; }

before-keep-extend-or-purge() {
  lose shop archive
  lose shop drafts
  lose shop cache
}
after-keep-extend-or-purge() {
  untrashed shop archive
  grep -x archive "$(cat "$NOTES/archive")/file"
  trashed shop drafts
  test ! -e "$(cat "$NOTES/cache")"
}

before-limit-the-trash() { :; }
after-limit-the-trash() { kubectl get storageclass fast -o yaml | grep trash-limit; }
