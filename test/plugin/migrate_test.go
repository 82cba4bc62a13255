package plugin_test

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"

	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/proxy"
)

const controller = `apiVersion: apps/v1
kind: Deployment
metadata: {name: controller}
spec:
  selector: {matchLabels: {app: controller}}
  template:
    metadata: {labels: {app: controller}}
    spec:
      serviceAccountName: %s
      containers:
      - name: csi-provisioner
        image: registry.k8s.io/sig-storage/csi-provisioner:v6.3.0
        args: [--timeout=2m, --leader-election, --default-fstype, xfs, --extra-create-metadata,
          --kube-api-qps=50, --feature-gates=Topology=true]
      - name: csi-attacher
        image: registry.k8s.io/sig-storage/csi-attacher:v4.12.0
        args: [-leader-election, -worker-threads=20, -resync=1h, -retry-interval-max=1m, -logtostderr, -max-entries=100]
`

func TestMigratedManifestsApplyAndRunWithEveryPermission(t *testing.T) {
	s := newScenario(t)
	account := s.Account(harness.UpstreamRBAC())
	containers := s.migrateAndApply(fmt.Sprintf(controller, account), "--driver", s.DriverName)
	if len(containers) != 1 {
		t.Fatalf("got %d containers", len(containers))
	}
	sidecar := s.NewSidecar(harness.SidecarOptions{Account: account, Args: append(containers[0].Args, "--journal=required")}).Start()
	pv := s.WaitBound(s.Claim("data", s.Class("fast")))
	s.WaitAttached(s.Attachment(pv, s.Node("n1", "")))
	if pv.Spec.CSI.FSType != "xfs" {
		t.Errorf("the PV's fsType is %q", pv.Spec.CSI.FSType)
	}
	if lines := sidecar.LogLines("ermission"); len(lines) > 0 {
		t.Errorf("the sidecar lacks permissions: %v", lines)
	}
}

const combinedController = `apiVersion: v1
kind: Pod
metadata: {name: controller}
spec:
  serviceAccountName: %s
  containers:
  - name: csi-sidecars
    image: example.com/csi-sidecars:v0.1.0
    args: ['--controllers=attacher,provisioner,resizer,snapshotter', --leader-election, --attacher-timeout=30s,
      --resizer-resize-timeout=30s, --provisioner-volume-name-prefix=disk, --snapshotter-snapshot-name-prefix=copy]
`

func TestAMigratedCSISidecarsDoesAllItsJobsAndDoctorKnowsOldGroups(t *testing.T) {
	s := newScenarioForAllRoles(t)
	account := s.Account(upstreamsRules())
	old := s.write("controller.yaml", fmt.Sprintf(combinedController, account))
	s.Kubectl("apply", "--validate=strict", "-f", s.write("new.yaml", s.Output(s.command("migrate", "--driver", s.DriverName, "-f", old))))
	pod := &corev1.Pod{ObjectMeta: s.Meta("controller")}
	s.WaitExists(pod)
	s.NewSidecar(harness.SidecarOptions{Account: account, Args: pod.Spec.Containers[0].Args}).Start()

	node, claim := s.Node("n1", "a"), s.Claim("data", s.Class("fast", harness.Expandable))
	pv := s.WaitBound(claim)
	s.WaitAttached(s.Attachment(pv, node))
	s.Resize(claim, "2Gi")
	s.WaitCapacity(claim, "2Gi")
	s.WaitReady(s.Snapshot("monday", claim, s.SnapshotClass("daily")))
	if snapshot := s.Driver.Snapshots()[0].Name; !strings.HasPrefix(pv.Name, "disk-") || !strings.HasPrefix(snapshot, "copy-") {
		t.Errorf("the names are %s and %s", pv.Name, snapshot)
	}

	s.says("doctor "+s.DriverName, fine, "Nothing is wrong")
	api, throughProxy := s.proxied()
	api.Inject(proxy.Fault{Unserved: true, Match: func(r proxy.Request) bool {
		return r.API == "groupsnapshot.storage.k8s.io/v1" || r.API == "groupsnapshot.storage.k8s.io/v1beta2"
	}})
	s.says("doctor "+s.DriverName+" "+throughProxy, stuck, "only as v1beta1", "8.4 or later")
}

// migrateAndApply applies what migrate makes of a manifest, and returns the containers of its Deployment.
func (s scenario) migrateAndApply(manifest string, args ...string) []corev1.Container {
	migrate := s.command(append([]string{"migrate", "-f", s.write("old.yaml", manifest)}, args...)...)
	s.Kubectl("apply", "--validate=strict", "-f", s.write("new.yaml", s.Output(migrate)))
	deployment := &appsv1.Deployment{ObjectMeta: s.Meta("controller")}
	s.WaitExists(deployment)
	return deployment.Spec.Template.Spec.Containers
}

func TestMigrateGrantsAllThatEveryRoleAndTheAuditorLack(t *testing.T) {
	s := newScenarioForAllRoles(t)
	account := s.Account(harness.RBAC{})
	containers := s.migrateAndApply(fmt.Sprintf(controller, account)+`      - {name: grow, image: csi-resizer, args: [--leader-election]}
      - {name: snap, image: csi-snapshotter, args: [--leader-election, --journal=required]}
`, "--driver", s.DriverName, "--controllers=all", "--arg=--audit-interval=1h")
	s.Grant(account, harness.RBAC{}) // returns once the API server knows of all earlier roles
	sidecar := s.NewSidecar(harness.SidecarOptions{Account: account, Args: containers[0].Args}).Start()

	node, claim := s.Node("n1", "a"), s.Claim("data", s.Class("fast", harness.Expandable))
	s.WaitAttached(s.Attachment(s.WaitBound(claim), node))
	s.Resize(claim, "2Gi")
	s.WaitCapacity(claim, "2Gi")
	s.WaitReady(s.Snapshot("monday", claim, s.SnapshotClass("daily")))
	s.WaitExists(&corev1.ConfigMap{ObjectMeta: s.Meta("outrigger.audit." + s.DriverName)})
	if lines := sidecar.LogLines("ermission"); len(lines) > 0 {
		t.Errorf("the sidecar lacks permissions: %v", lines)
	}
}

func TestMonitoringHasTheChartsAlerts(t *testing.T) {
	s := newScenario(t)
	type object struct {
		Kind string
		Spec struct{ Groups json.RawMessage }
	}
	groups := func(manifests string) string {
		for doc := range strings.SplitSeq(manifests, "\n---\n") {
			if o := decode[object](s, result{stdout: doc}); o.Kind == "PrometheusRule" {
				return string(o.Spec.Groups)
			}
		}
		t.Fatalf("no alerts in:\n%s", manifests)
		return ""
	}
	chart := s.Helm("template", "x", "charts/outrigger", "--set=driver.name=a.io,driver.image=d,alerts.enabled=true,auditor.enabled=true",
		"--set=resizer.enabled=true,snapshotter.enabled=true", `--set-literal=alerts.selector=job="storage/outrigger-controller"`)
	input := fmt.Sprintf(controller, "a") + `      - {name: grow, image: csi-resizer, args: [--leader-election]}
      - {name: snap, image: csi-snapshotter, args: [--leader-election]}
`
	migrated := s.Output(s.command("migrate", "-f", s.write("old.yaml", input), "-n", "storage", "--driver=a.io", "--controllers=all",
		"--monitoring", "--arg=--audit-interval=1h"))
	if diff := cmp.Diff(groups(chart), groups(migrated)); diff != "" {
		t.Errorf("-chart +migrate:\n%s", diff)
	}
}
