package snapshots_test

import (
	"net/http"
	"strings"
	"testing"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

// startWith runs all roles with the given rights, and binds a claim.
func startWith(t *testing.T, rights harness.RBAC, flags ...string) (b *bed, account string) {
	s := cluster.Scenario(t, harness.Setup{Capabilities: testdriver.CapSnapshot | testdriver.CapPublish | testdriver.CapExpand})
	s.RunSnapshotController()
	b, account = &bed{Scenario: s, api: s.NewProxy()}, s.Account(rights)
	args := append(harness.FastRetry("--controllers=all"), flags...)
	b.sidecar = b.NewSidecar(harness.SidecarOptions{Args: args, Proxy: b.api, Account: account}).Start()
	b.class = b.SnapshotClass("daily")
	b.claim = b.Claim("data", b.Class("fast", harness.Expandable))
	b.pv = b.WaitBound(b.claim)
	return b, account
}

func (b *bed) expectNothingForbidden() {
	b.T.Helper()
	for _, request := range b.api.Requests("", "") {
		if request.Status == http.StatusForbidden {
			b.T.Errorf("a request was forbidden: %s", request)
		}
	}
}

// ZFS LocalPV's chart has these rules.
func TestUpdateOnAContentsStatusIsEnoughToTakeSnapshots(t *testing.T) {
	const status = "volumesnapshotcontents/status"
	rights := harness.OutriggerRBAC("snapshotter", "resizer").Without(status)
	b, _ := startWith(t, rights.With(harness.Rule(snapshotv1.GroupName, status, "update")))
	snapshot := b.snapshot("monday")
	b.WaitReady(snapshot)
	b.Delete(snapshot)
	b.expectClean(snapshot, harness.ContentOf(snapshot))
	b.expectNothingForbidden()
}

func TestEveryRoleMakesDoWithUpdateAndKeepsWhatItsCachesLeaveOut(t *testing.T) {
	rights := harness.OutriggerRBAC("snapshotter", "resizer")
	for _, rule := range rights.Cluster {
		for i, verb := range rule.Verbs {
			if verb == "patch" && rule.Resources[0] != "events" {
				rule.Verbs[i] = "update"
			}
		}
	}
	b, _ := startWith(t, rights)
	b.Update(b.pv, func() { b.pv.Labels = map[string]string{"team": "shop"} })
	va := b.Attachment(b.pv, b.Node("n1", ""))
	b.WaitAttached(va)
	b.Resize(b.claim, "2Gi")
	b.WaitCapacity(b.claim, "2Gi")
	b.WaitFor(b.pv, "to grow", func() bool { return b.pv.Spec.Capacity.Storage().String() == "2Gi" })
	expect(b, "the PV's label", "shop", b.pv.Labels["team"])
	snapshot := b.snapshot("monday")
	b.WaitReady(snapshot)
	b.Delete(snapshot, va, b.claim)
	b.expectClean(snapshot, harness.ContentOf(snapshot), va, b.pv)
	b.WaitVolumes(0)
	b.expectNothingForbidden()
}

func TestARoleWithoutAPermissionIsOffAndSaysSoUntilItIsGranted(t *testing.T) {
	t.Parallel()
	for resource, verbs := range map[string]string{"volumesnapshotcontents/status": "patch", "volumesnapshotclasses": "get list watch"} {
		t.Run(resource, func(t *testing.T) {
			b, account := startWith(t, harness.OutriggerRBAC("snapshotter", "resizer").Without(resource), "--leader-election")
			rule := "resources: [" + resource + "]"
			status, body := b.sidecar.Get("/readyz")
			if status != http.StatusOK || !strings.Contains(body, "the snapshotter is off") || !strings.Contains(body, rule) {
				t.Errorf("/readyz answers %d: %s", status, body)
			}
			b.sidecar.WaitMetric("outrigger_role_off", 1, "snapshotter")

			first := b.snapshot("first")
			b.WaitEvent(first, wellknown.ReasonSnapshotCreationFailed, "snapshotter is off", rule)
			// The pass that tells the second has seen the first again.
			second := b.snapshot("second")
			b.WaitEvent(second, wellknown.ReasonSnapshotCreationFailed, "snapshotter is off")
			expect(b, "the Warning's count", 1, b.WaitEvent(first, wellknown.ReasonSnapshotCreationFailed).Count)
			if _, err := b.snapshottersLease(); !apierrors.IsNotFound(err) {
				t.Errorf("want no Lease for the snapshotter, got the error %v", err)
			}
			expect(b, "the calls", 0, b.Driver.Count(testdriver.CreateSnapshot))
			b.expectNothingForbidden()

			b.Grant(account, harness.RBAC{}.With(harness.Rule(snapshotv1.GroupName, resource, verbs)))
			b.WaitReady(first)
			_, err := b.snapshottersLease()
			b.Must(err)
			_, body = b.sidecar.Get("/readyz")
			expect(b, "/readyz", "ok", body)
			b.sidecar.WaitMetric("outrigger_role_off", 0, "snapshotter")
		})
	}
}

func (b *bed) snapshottersLease() (*coordinationv1.Lease, error) {
	name := wellknown.LeaseName(wellknown.RoleSnapshotter, b.DriverName)
	return b.Client.CoordinationV1().Leases(b.Namespace).Get(b.Ctx, name, metav1.GetOptions{})
}

func TestTheSourceOfASnapshotInDoubtIsKeptWhileTheSnapshotterIsOff(t *testing.T) {
	b := newBed(t, testdriver.CapSnapshot)
	b.inDoubt("monday")
	b.sidecar.Kill()
	rights := harness.OutriggerRBAC("snapshotter").Without("volumesnapshotcontents/status")
	b.NewSidecar(harness.SidecarOptions{Args: []string{"--controllers=all"}, Account: b.Account(rights)}).Start()
	b.Update(b.claim, func() { b.claim.Finalizers = nil })
	b.Delete(b.claim)
	b.WaitMessage(b.pv, "kept because", "snapshot")
	expect(b, "the deletions", 0, b.Driver.Count(testdriver.Delete))
}
