package faults_test

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/proxy"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

// TestACrashAtAnyStepLeaksAndLosesNothing learns the steps from healthy lifecycles, so a new
// write or call is covered without a change here. Each kill meets every change, on a claim of its own.
func TestACrashAtAnyStepLeaksAndLosesNothing(t *testing.T) {
	t.Parallel()
	healthy := newCrashRun(cluster.Cluster(t).Scenario(t, crashSetup()), boundary{})
	stageOf := map[string]int{}
	for i, stage := range healthy.stages() {
		stage.begin()
		stage.await()
		for _, step := range healthy.gate.commonSteps() {
			if _, known := stageOf[step]; !known {
				stageOf[step] = i
			}
		}
	}
	// The last write's effect shows a moment before the gate hears of it.
	healthy.sidecar.Terminate()
	healthy.api.Close()
	for _, step := range healthy.gate.commonSteps() {
		if _, known := stageOf[step]; !known {
			stageOf[step] = len(healthy.stages()) - 1
		}
	}
	for _, step := range []string{"open record", "CreateVolume", "create persistentvolumes", "close record", "ControllerPublishVolume",
		"open attacher record", "close attacher record", "patch volumeattachments/status", "ControllerUnpublishVolume", "DeleteVolume",
		"delete persistentvolumes"} {
		if _, found := stageOf[step+" 1"]; !found {
			t.Fatalf("a healthy lifecycle lacks the step %q; it has %v", step, stageOf)
		}
	}

	for step, last := range stageOf {
		for side, after := range map[string]bool{"before ": false, "after ": true} {
			t.Run(side+strings.ReplaceAll(step, "/", " "), func(t *testing.T) {
				run := newCrashRun(cluster.Scenario(t, crashSetup()), boundary{step, after})
				run.crashIn(last)
				run.changeAndRestart()
				run.Eventually("the backend to match the cluster", run.converged)
				deleteEverything(run.Scenario)
			})
		}
	}
}

func crashSetup() harness.Setup {
	return harness.Setup{Capabilities: testdriver.CapPublish | testdriver.CapTopology}
}

// subject is one claim of a crash run, and what happens to it while the sidecar is dead.
type subject struct {
	name   string
	change func(*harness.Scenario, *subject)
	class  *storagev1.StorageClass
	node   *corev1.Node
	claim  *corev1.PersistentVolumeClaim
	va     *storagev1.VolumeAttachment
	// mayWait excuses a claim that nothing can be made for. zone, if set, is where its volume must be.
	mayWait bool
	zone    string
}

func changes() map[string]func(*harness.Scenario, *subject) {
	return map[string]func(*harness.Scenario, *subject){
		"unchanged":       func(*harness.Scenario, *subject) {},
		"claim-deleted":   deleteClaim,
		"claim-recreated": func(s *harness.Scenario, x *subject) { recreateClaim(s, x, "") },
		"class-deleted": func(s *harness.Scenario, x *subject) {
			s.Delete(x.class)
			x.mayWait = !slices.Contains(openRecords(s), volumeName(x.claim)) && !s.Get(pvFor(x.claim))
		},
		"class-replaced": func(s *harness.Scenario, x *subject) {
			s.ReplaceClass(x.name, harness.LateBinding, harness.Param("tier", "iron"))
		},
		"node-changed":    changeNode,
		"bound-elsewhere": bindElsewhere,
	}
}

func deleteAttachment(s *harness.Scenario, x *subject) {
	if x.va != nil {
		s.Delete(x.va)
	}
}

func deleteClaim(s *harness.Scenario, x *subject) {
	deleteAttachment(s, x)
	remove(s, x.claim)
}

func recreateClaim(s *harness.Scenario, x *subject, volume string) {
	deleteClaim(s, x)
	x.claim = s.Claim(x.name, x.class, harness.OnNode(x.node), func(c *corev1.PersistentVolumeClaim) { c.Spec.VolumeName = volume })
}

func changeNode(s *harness.Scenario, x *subject) {
	deleteAttachment(s, x)
	s.DeleteNode(x.node)
	x.node = s.Node("replacement", "zone-b")
	if s.Get(x.claim) && x.claim.DeletionTimestamp == nil {
		s.Annotate(x.claim, wellknown.AnnSelectedNode, x.node.Name)
		if !s.Get(pvFor(x.claim)) {
			x.zone = "zone-b"
		}
	}
}

// bindElsewhere gives the claim a static PV. One that has its own PV already can only get there by being recreated.
func bindElsewhere(s *harness.Scenario, x *subject) {
	static := staticPV(s, "static", x.class)
	if s.Get(x.claim) && x.claim.Spec.VolumeName == "" {
		s.Update(x.claim, func() { x.claim.Spec.VolumeName = cmp.Or(x.claim.Spec.VolumeName, static.Name) })
	}
	if x.claim.Spec.VolumeName != static.Name {
		recreateClaim(s, x, static.Name)
	}
}

// crashRun takes one claim for each change through a lifecycle, in step.
type crashRun struct {
	*harness.Scenario
	sidecar  *harness.Sidecar
	api      *proxy.Proxy
	gate     *gate
	subjects []*subject
}

func newCrashRun(s *harness.Scenario, at boundary) *crashRun {
	run := &crashRun{Scenario: s, api: s.NewProxy()}
	run.sidecar = s.NewSidecar(harness.SidecarOptions{Args: quick("--timeout=5m"), Proxy: run.api})
	shared := s.Node("shared", "zone-a")
	var claims []*corev1.PersistentVolumeClaim
	for name, change := range changes() {
		x := &subject{name: name, change: change, node: shared, class: s.Class(name, harness.LateBinding, harness.Param("tier", "gold"))}
		if name == "node-changed" {
			x.node = s.Node("doomed", "zone-a")
		}
		x.claim = s.Claim(name, x.class, harness.OnNode(x.node))
		run.subjects, claims = append(run.subjects, x), append(claims, x.claim)
	}
	run.gate = newGate(s, run.api, run.sidecar, at, claims)
	return run
}

// stage is what a user does next, and the wait for the sidecar's whole answer to it.
type stage struct{ begin, await func() }

func (r *crashRun) stages() []stage {
	each := func(do func(*subject)) func() {
		return func() {
			for _, x := range r.subjects {
				do(x)
			}
		}
	}
	return []stage{
		{func() { r.sidecar.Launch() }, each(func(x *subject) {
			r.WaitBound(x.claim)
			r.WaitEvent(x.claim, wellknown.ReasonProvisioningSucceeded)
			waitRecords(r.Scenario, 0)
		})},
		{each(func(x *subject) {
			x.va = r.NewAttachment(r.WaitBound(x.claim), x.node)
			r.gate.follow(x.va.Name, volumeName(x.claim))
			r.Create(x.va)
		}), each(func(x *subject) { r.WaitAttached(x.va) })},
		{each(func(x *subject) { r.Delete(x.va) }), func() {
			each(func(x *subject) { r.WaitGone(x.va) })()
			waitAttacherRecords(r.Scenario, 0)
		}},
		{each(func(x *subject) { r.Delete(x.claim) }), each(func(x *subject) { r.WaitGone(pvFor(x.claim)) })},
	}
}

// crashIn goes through the stages until the gate has killed the sidecar, which is due in the given one.
func (r *crashRun) crashIn(last int) {
	r.T.Helper()
	stages := r.stages()
	for _, stage := range stages[:last] {
		stage.begin()
		stage.await()
	}
	stages[last].begin()
	if code := r.sidecar.WaitExit(); code != -1 {
		r.T.Fatalf("the sidecar ended by itself, with code %d", code)
	}
}

func (r *crashRun) changeAndRestart() {
	r.T.Helper()
	for _, x := range r.subjects {
		x.change(r.Scenario, x)
	}
	r.api.Heal()
	r.Driver.Heal()
	r.sidecar.Start()
}

// converged holds when each claim has its volume, and the backend has just what PVs and attachments name.
func (r *crashRun) converged() error {
	if open := openRecords(r.Scenario); len(open) > 0 {
		return fmt.Errorf("records are open: %q", open)
	}
	want, zones := map[string][]string{}, map[string]string{}
	for _, x := range r.subjects {
		if !r.Get(x.claim) || x.mayWait {
			continue
		}
		pv := &corev1.PersistentVolume{}
		if pv.Name = x.claim.Spec.VolumeName; x.claim.Status.Phase != corev1.ClaimBound || !r.Get(pv) {
			return fmt.Errorf("claim %s is %s, without a PV", x.name, x.claim.Status.Phase)
		}
		handle := pv.Spec.CSI.VolumeHandle
		want[handle], zones[handle] = nil, x.zone
		if x.va != nil && r.Get(x.va) {
			if !x.va.Status.Attached || x.va.DeletionTimestamp != nil {
				return fmt.Errorf("the attachment of %s may be unfinished", x.name)
			}
			want[handle] = []string{harness.NodeID(x.node)}
		}
	}
	return r.backendHas(want, zones)
}

// backendHas checks each volume's nodes and zone, by its handle.
func (r *crashRun) backendHas(want map[string][]string, zones map[string]string) error {
	got := map[string][]string{}
	for _, v := range r.Driver.Volumes() {
		got[v.ID] = v.Nodes()
		if zones[v.ID] != "" && v.Topology[r.ZoneKey] != zones[v.ID] {
			return fmt.Errorf("volume %s is in %v, where its claim's node is not", v.Name, v.Topology)
		}
	}
	if pvs := r.PVs(); len(pvs) != len(want) || !maps.EqualFunc(got, want, slices.Equal) {
		return fmt.Errorf("there are %d PVs, and the backend's volumes and their nodes are %v, want %v", len(pvs), got, want)
	}
	return nil
}
