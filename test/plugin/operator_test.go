package plugin_test

import (
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	rbacv1 "k8s.io/api/rbac/v1"

	"github.com/csi-outrigger/outrigger/test/internal/harness"
)

// standIn prepares the sidecar under the name of one of upstream's.
func (s scenario) standIn(program string, o harness.SidecarOptions) *harness.Sidecar {
	o.Binary = filepath.Join(s.Dir, program)
	s.Must(os.Symlink(s.Build("./cmd/outrigger"), o.Binary))
	return s.NewSidecar(o)
}

// upstreamsRules are those in the manifests of all four sidecars.
func upstreamsRules() harness.RBAC {
	const snapshots, groups = "snapshot.storage.k8s.io", "groupsnapshot.storage.k8s.io"
	return harness.UpstreamRBAC().With([]rbacv1.PolicyRule{
		harness.Rule("", "pods", "get list watch"),
		harness.Rule("", "persistentvolumeclaims/status", "patch"),
		harness.Rule("storage.k8s.io", "volumeattributesclasses", "get list watch"),
		harness.Rule(snapshots, "volumesnapshotclasses", "get list watch"),
		harness.Rule(snapshots, "volumesnapshotcontents", "get list watch update patch"),
		harness.Rule(snapshots, "volumesnapshotcontents/status", "update patch"),
		harness.Rule(groups, "volumegroupsnapshotclasses", "get list watch"),
		harness.Rule(groups, "volumegroupsnapshotcontents", "get list watch update patch"),
		harness.Rule(groups, "volumegroupsnapshotcontents/status", "update patch"),
	}...)
}

func TestOnlyTheImagesChangeAndACommandPrintsWhatIsThenMissing(t *testing.T) {
	s := newScenarioForAllRoles(t)
	account := s.Account(upstreamsRules())
	var sidecars []*harness.Sidecar
	for _, role := range []string{"provisioner", "attacher", "resizer", "snapshotter"} {
		sidecar := s.standIn("csi-"+role, harness.SidecarOptions{Account: account, Args: []string{"--leader-election"}}).Start()
		sidecar.WaitLog(`"Ready"`, `roles=["`+role+`"]`)
		sidecars = append(sidecars, sidecar)
	}
	s.standIn("livenessprobe", harness.SidecarOptions{}).Start().WaitStatus("/healthz", http.StatusOK)

	node, claim := s.Node("n1", "a"), s.Claim("data", s.Class("fast", harness.Expandable))
	attachment := s.Attachment(s.WaitBound(claim), node)
	s.WaitAttached(attachment)
	s.Resize(claim, "2Gi")
	s.WaitCapacity(claim, "2Gi")
	snapshot := s.Snapshot("monday", claim, s.SnapshotClass("daily"))
	s.WaitReady(snapshot)
	s.Delete(snapshot, attachment, claim)
	s.ExpectClean()
	sidecars[0].WaitLog("permissions are missing", "kept in a Lease")

	apply := s.Command("kubectl", "apply", "--validate=strict", "-f", "-")
	apply.Stdin = strings.NewReader(s.Output(s.command("rbac", "--driver", s.DriverName, "--service-account", account, "--controllers=all")))
	s.Output(apply)
	s.Grant(account, harness.RBAC{}) // returns once the API server knows of all earlier roles
	for _, sidecar := range sidecars {
		sidecar.Restart()
		if lines := sidecar.LogLines("ermission"); len(lines) > 0 {
			t.Errorf("a sidecar still lacks permissions: %v", lines)
		}
	}
}

func TestAStandInWorksWithTheFlagsOfANewerUpstream(t *testing.T) {
	s := newScenario(t)
	newer := []string{"--ranking-interval", "1m", "--feature-gates=VolumeRanking=true"}
	sidecar := s.standIn("csi-provisioner", harness.SidecarOptions{Args: newer}).Start()
	s.WaitBound(s.Claim("data", s.Class("fast")))
	sidecar.WaitLog("WARNING: ignoring --ranking-interval")
	sidecar.WaitLog("WARNING: ignoring the feature gate VolumeRanking")

	sidecar.Kill()
	sidecar.Args = append(sidecar.Args, "--claim-selector=team=a")
	if sidecar.Launch().WaitExit() == 0 {
		t.Error("it ran with a flag that may limit its claims")
	}
	sidecar.WaitLog("unknown flag --claim-selector", "may not be safe to ignore")
}
