package stalls_test

import (
	"errors"
	"maps"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	"google.golang.org/grpc/codes"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/proxy"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

// wait is something that a role waits for.
type wait struct {
	// site is the function that makes it. Says and wayOut are parts of its message.
	site, says, wayOut string
	// play brings it about, and returns the object that a user would look at. End takes the way out, and waits for the work to be done.
	play func(b *bed) (on harness.Object, end func())
	// flags are for the sidecar, and other are the capabilities in which its driver differs from everyCall.
	flags []string
	other testdriver.Capability
	// unplayed says why it has no play. Its words are then looked for in its source.
	unplayed string
}

func TestEveryWaitHasAMessageAnEndAndAWayOut(t *testing.T) {
	texts := functions(t)
	for _, w := range waits() {
		t.Run(w.site+": "+w.says, func(t *testing.T) {
			if w.play == nil {
				if text := texts[w.site]; w.unplayed == "" || !strings.Contains(text, w.says) || !strings.Contains(text, w.wayOut) {
					t.Errorf("it needs a play, or a reason and its words in this source:\n%s", text)
				}
				return
			}
			b := newBed(t, everyCall^w.other, harness.FastRetry(w.flags...)...)
			on, end := w.play(b)
			b.Eventually("the message", func() error {
				events := b.Events(on)
				if !slices.ContainsFunc(events, w.isIn) {
					return errors.New(harness.Lines(events, harness.DescribeEvent))
				}
				return nil
			})
			end()
		})
	}
}

func (w wait) isIn(e corev1.Event) bool {
	message := strings.ToLower(e.Message)
	return strings.Contains(message, strings.ToLower(w.says)) && strings.Contains(message, strings.ToLower(w.wayOut))
}

func TestEveryWaitHasARow(t *testing.T) {
	makesWait := regexp.MustCompile(`queue\.Waitf?\(|ShowAs\(queue\.Busy\)|return (turn\.)?Wait\(|\.Await\(|Use\{`)
	rows := map[string]int{}
	for _, w := range waits() {
		rows[w.site]++
	}
	// These only word or pass on the waits of other rows.
	rows["call.Late.Await"], rows["snapshot.checker.awaitRestores"], rows["attach.publisher.awaitTurn"] = 1, 1, 1
	rows["reclaim.target.waitFor"], rows["recycle.recycler.explain"] = 1, 1
	// This shows nothing, since its claim is being served under another name.
	rows["orphan.Controller.take"] = 1
	var sites []string
	for name, text := range functions(t) {
		made := len(makesWait.FindAllString(text, -1))
		if made > 0 && !strings.HasPrefix(name, "queue.") {
			sites = append(sites, name)
		}
		if made > rows[name] && rows[name] > 0 {
			t.Errorf("%s makes %d waits, and has %d rows", name, made, rows[name])
		}
	}
	expectSame(t, "the functions that make a wait", sites, slices.Collect(maps.Keys(rows)))
}

func waits() []wait {
	return slices.Concat(waitsOfClaims(), waitsForSourceNodes(), waitsForSharedStorage(), waitsOfDeletions(), waitsOfAttachments(),
		waitsOfVanishedAttachments(), waitsOfResizes(), waitsOfMutableKeys(), waitsOfSnapshots(), waitsOfRecycling())
}

const (
	byItself = "ends by itself; lower the flag"
	// lagging is for a wait that lasts only while Kubernetes' own controllers lag, which all scenarios share.
	lagging = "kube-controller-manager ends it at once"
)

// unanswered returns flags under which a call that hangs is soon over, and its wait lasts long enough to be announced.
func unanswered(more ...string) []string {
	return append([]string{"--timeout=1s", "--late-call-wait=4s"}, more...)
}

func (b *bed) hangOnce(method testdriver.Method) *testdriver.Injected {
	return b.Driver.Inject(testdriver.Fault{Method: method, Times: 1, Hang: true})
}

// then makes one step of several.
func then(steps ...func()) func() {
	return func() {
		for _, step := range steps {
			step()
		}
	}
}

func (b *bed) deletes(objects ...harness.Object) func() { return func() { b.Delete(objects...) } }
func (b *bed) isGone(objects ...harness.Object) func()  { return func() { b.WaitGone(objects...) } }
func (b *bed) isBound(c *claim) func()                  { return func() { b.WaitBound(c) } }

func (b *bed) isAttached(va *storagev1.VolumeAttachment) func() { return func() { b.WaitAttached(va) } }

// dismisses runs the command in an object's events.
func (b *bed) dismisses(on harness.Object) func() {
	return func() { b.dismiss(harness.Lines(b.Events(on), harness.DescribeEvent)) }
}

func waitsOfClaims() []wait {
	return []wait{
		{site: "call.Call.Failure", says: "the driver is still working", wayOut: "check the driver's log",
			play: func(b *bed) (harness.Object, func()) {
				working, c := b.refuse(testdriver.Create, codes.Aborted), b.Claim("data", b.Class("fast"))
				return c, then(working.Remove, b.isBound(c))
			}},
		{site: "datasource.waitUntil", says: "to be Bound", wayOut: "Describe that object",
			play: func(b *bed) (harness.Object, func()) {
				source := b.Claim("source", b.Class("broken", harness.Param("tier", wrong)))
				c := b.Claim("data", b.Class("fast"), harness.CloneOf(source))
				return c, then(func() { b.ReplaceClass("broken") }, b.isBound(c))
			}},
		{site: "turn.line.holdsUp", says: "waits for its turn", wayOut: "comes by itself",
			play: func(b *bed) (harness.Object, func()) {
				source, _ := b.bound("source")
				b.Driver.SetCloneTime(3 * time.Second)
				class := b.Class("locking", harness.Habits(testdriver.AbortedForBusySource))
				b.Claim("first", class, harness.CloneOf(source))
				b.WaitCalls(testdriver.Create, 2)
				c := b.Claim("second", class, harness.CloneOf(source))
				return c, b.isBound(c)
			}},
		{site: "provision.claimReconciler.explainMissingClass", says: "looking for StorageClass", wayOut: "Check the API server",
			play: func(b *bed) (harness.Object, func()) {
				b.api.PauseWatch("storageclasses")
				b.api.Inject(proxy.Fault{Verb: "list", Resource: "storageclasses", Status: http.StatusInternalServerError})
				c := b.Claim("data", b.Class("fast"))
				return c, then(b.api.Heal, b.isBound(c))
			}},
		{site: "provision.nodeSelector.reconsider", says: "waiting up to 30s", wayOut: "Check the driver's node plugin",
			other: testdriver.CapTopology,
			play: func(b *bed) (harness.Object, func()) {
				node := b.NewNode("node", "zone-a")
				b.Create(node)
				c := b.Claim("data", b.Class("late", harness.LateBinding), harness.OnNode(node))
				return c, then(func() { b.Create(b.NewCSINode(node)) }, b.isBound(c))
			}},
		{site: "provision.fullNodes.await", says: "again chosen a node that had no room", wayOut: "Free some space",
			other: testdriver.CapTopology, flags: []string{"--retry-interval-start=2s", "--retry-interval-max=4s"},
			play: func(b *bed) (harness.Object, func()) {
				node := b.Node("node", "zone-a")
				b.Driver.SetFull("zone-a")
				c := b.Claim("data", b.Class("late", harness.LateBinding), harness.OnNode(node))
				for range 2 {
					b.WaitFor(c, "to be handed back", func() bool { return c.Annotations[wellknown.AnnSelectedNode] == "" })
					b.Annotate(c, wellknown.AnnSelectedNode, node.Name)
				}
				return c, then(func() { b.Driver.SetFull() }, b.isBound(c))
			}},
		{site: "provision.nodeSelector.waitForRoom", says: "has no room for it", wayOut: "Free some space",
			unplayed: "it needs a sidecar on each node, as TestAnImmediateClaimThatFitsNoNodeSaysSo has"},
		{site: "provision.claimReconciler.prepare", says: "earlier DeleteVolume", wayOut: "Await(",
			unplayed: "it needs --journal=off, and a reply that is too small and whose deletion times out"},
	}
}

// madeAgain gives a claim of a class that names its directory a successor, once the first has been deleted.
func (b *bed) madeAgain(hinder func() *testdriver.Injected) (next *claim, hindrance *testdriver.Injected) {
	first, _ := b.bound("data", harness.DirectoryPerClaim)
	hindrance = hinder()
	b.Delete(first)
	b.WaitGone(first)
	b.WaitHit(hindrance)
	return b.Claim("data", b.NewClass("data")), hindrance
}

func waitsForSharedStorage() []wait {
	const sendNames = "--extra-create-metadata"
	return []wait{
		{site: "turn.Gate.mayCreate", says: "is under way", wayOut: "ends with its call", flags: []string{sendNames, "--timeout=5m"},
			play: func(b *bed) (harness.Object, func()) {
				c, deleting := b.madeAgain(func() *testdriver.Injected { return b.hang(testdriver.Delete) })
				return c, then(deleting.Remove, b.isBound(c))
			}},
		{site: "turn.Gate.mayCreate", says: "could still take effect", wayOut: byItself, flags: unanswered(sendNames),
			play: func(b *bed) (harness.Object, func()) {
				c, _ := b.madeAgain(func() *testdriver.Injected { return b.hangOnce(testdriver.Delete) })
				return c, b.isBound(c)
			}},
		{site: "turn.Gate.mayCreate", says: "is still at work", wayOut: "restart it", flags: unanswered(sendNames),
			play: func(b *bed) (harness.Object, func()) {
				c, erasing := b.madeAgain(func() *testdriver.Injected { return b.Driver.EraseSlowly(b.Driver.Volumes()[0].ID) })
				return c, then(erasing.Remove, b.isBound(c))
			}},
		{site: "turn.Gate.BeginDelete", says: "is getting a volume", wayOut: "ends with its call", flags: []string{sendNames, "--timeout=5m"},
			play: func(b *bed) (harness.Object, func()) {
				first, pv := b.bound("data", harness.DirectoryPerClaim)
				creating, elsewhere := b.hang(testdriver.Create), b.ExtraNamespace("elsewhere")
				c := b.Claim("data", b.NewClass("data"), func(c *claim) { c.Namespace = elsewhere })
				b.WaitHit(creating)
				b.Delete(first)
				return pv, then(creating.Remove, b.isBound(c))
			}},
		{site: "turn.Gate.BeginDelete", says: "comes after the claim that waits", wayOut: "raise --timeout", flags: unanswered(sendNames),
			play: func(b *bed) (harness.Object, func()) {
				c, _ := b.madeAgain(func() *testdriver.Injected { return b.hang(testdriver.Delete) })
				return &b.PVs()[0], b.isBound(c)
			}},
		{site: "reclaim.Successors.AwaitTurn", says: "waiting for the deletion of volume", wayOut: "goes on by itself",
			unplayed: "it is shorter than the time for which a wait is not announced"},
		{site: "reclaim.Successors.MakeWay", says: "waiting for Kubernetes to release PV", wayOut: "kube-controller-manager", unplayed: lagging},
		{site: "reclaim.keeper.explainSuperseded", says: "which has the same storage", wayOut: "kubectl delete pv", flags: []string{sendNames},
			play: func(b *bed) (harness.Object, func()) {
				c, failing := b.madeAgain(func() *testdriver.Injected { return b.refuse(testdriver.Delete, codes.Internal) })
				pvs := b.PVs()
				old := pvs[slices.IndexFunc(pvs, func(pv volume) bool { return pv.Spec.ClaimRef.UID != c.UID })]
				return &old, then(b.isBound(c), failing.Remove, b.deletes(c), b.isGone(&old))
			}},
		{site: "reclaim.keeper.removeSuperseded", says: "goes once it is detached", wayOut: "Stop the pod", flags: []string{sendNames},
			play: func(b *bed) (harness.Object, func()) {
				first, pv := b.bound("data", harness.Habits(testdriver.HandleFromClaim))
				va := b.attach(pv)
				b.Delete(first)
				b.WaitGone(first)
				b.WaitBound(b.Claim("data", b.NewClass("data")))
				return pv, then(b.deletes(va), b.isGone(pv))
			}},
	}
}

func waitsOfDeletions() []wait {
	return []wait{
		{site: "inuse.attachedTo", says: "still attached to node", wayOut: "as soon as it is detached",
			play: func(b *bed) (harness.Object, func()) {
				c, pv := b.bound("data")
				va := b.attach(pv)
				b.Delete(c)
				return pv, then(b.deletes(va), b.isGone(pv))
			}},
		{site: "inuse.Checker.usedOnNode", says: "still lists it as in use", wayOut: "its pod there has stopped",
			other: testdriver.CapPublish,
			play: func(b *bed) (harness.Object, func()) {
				c, pv := b.bound("data")
				b.attach(pv)
				unmount := b.mount(pv)
				b.Delete(c)
				return pv, then(unmount, b.isGone(pv))
			}},
		{site: "inuse.namedBy", says: "names the same volume handle", wayOut: "that PV is gone",
			unplayed: "only the recycler shows it, as in TestRecyclingRefusesWithTheReasonUntilItIsGone"},
		{site: "inuse.ExplainStale", says: "until it is certain that nothing uses it", wayOut: "Check the API server",
			play: func(b *bed) (harness.Object, func()) {
				c, pv := b.bound("data")
				resume := b.api.PauseWatch("volumeattachments")
				va := b.Attachment(pv, b.Node("node", ""))
				b.Delete(c)
				return pv, then(b.deletes(va), resume, b.isGone(pv))
			}},
		{site: "records.Guard.AwaitLateCreateOf", says: "could still take effect after a delete", wayOut: byItself,
			flags: unanswered("--late-call-wait=8s"),
			play: func(b *bed) (harness.Object, func()) {
				b.hangOnce(testdriver.Create)
				c, pv := b.bound("data")
				b.Delete(c)
				return pv, b.isGone(pv)
			}},
		{site: "records.Guard.OpenClone", says: "a clone of it, may be unfinished", wayOut: "kubectl outrigger dismiss",
			play: func(b *bed) (harness.Object, func()) {
				source, pv, _ := b.failingClone()
				b.ForceDelete(source)
				return pv, then(b.dismisses(pv), b.isGone(pv))
			}},
		{site: "snapshot.kind.needsSource", says: "may be unfinished", wayOut: "delete the VolumeSnapshot",
			flags: []string{"--journal-give-up-after=3s"},
			play: func(b *bed) (harness.Object, func()) {
				b.refuse(testdriver.CreateSnapshot, codes.Internal)
				snapshot, _ := b.snapshot()
				b.waitWarning(snapshot)
				pv := &b.PVs()[0]
				b.ForceDelete(b.NewClaim("data", nil))
				return pv, then(b.deletes(snapshot), b.isGone(pv))
			}},
		{site: "snapshot.kind.snapshotsOf", says: "it has snapshots", wayOut: "the last one is deleted",
			other: testdriver.CapDependentSnapshots,
			play: func(b *bed) (harness.Object, func()) {
				snapshot, _ := b.snapshot()
				b.WaitReady(snapshot)
				pv := &b.PVs()[0]
				b.Delete(b.NewClaim("data", nil))
				return pv, then(b.deletes(snapshot), b.isGone(pv))
			}},
		{site: "resize.calls.use", says: "an expansion or a change of it is running", wayOut: "that has ended", flags: []string{"--timeout=5m"},
			play: func(b *bed) (harness.Object, func()) {
				c, pv := b.bound("data")
				growing := b.hang(testdriver.Expand)
				b.Resize(c, "2Gi")
				b.WaitHit(growing)
				b.Delete(c)
				return pv, then(growing.Remove, b.isGone(pv))
			}},
		{site: "reclaim.keeper.waitInTrash", says: "the volume is kept until", wayOut: "kubectl outrigger trash",
			play: func(b *bed) (harness.Object, func()) {
				c, pv := b.bound("data", harness.Param(wellknown.ClassDeleteAfter, "7d"))
				b.Delete(c)
				return pv, then(func() { b.plugin("trash", "purge", pv.Name, "--yes") }, b.isGone(pv))
			}},
		{site: "reclaim.Reclaimer.warnClaim", says: "stays only as long as claim", wayOut: "kubectl outrigger restore",
			play: func(b *bed) (harness.Object, func()) {
				c, pv := b.bound("data")
				b.Delete(pv)
				return pv, then(b.pastes(pv), b.isBound(c))
			}},
		{site: "reclaim.Reclaimer.take", says: "only a Released volume is deleted", wayOut: "Set its reclaim policy to Retain",
			play: func(b *bed) (harness.Object, func()) {
				pv := b.PV("unused", func(pv *volume) {
					pv.Annotations, pv.Finalizers = map[string]string{wellknown.AnnProvisionedBy: b.DriverName}, []string{wellknown.FinalizerProvisioner}
					pv.Spec.PersistentVolumeReclaimPolicy, pv.Spec.StorageClassName = corev1.PersistentVolumeReclaimDelete, b.Name("none")
				})
				b.WaitPhase(pv, corev1.VolumeAvailable)
				b.Delete(pv)
				return pv, then(func() { b.Patch(pv, `{"spec": {"persistentVolumeReclaimPolicy": "Retain"}}`) }, b.isGone(pv))
			}},
		{site: "reclaim.checks.checkUnclaimed", says: "its claimRef was cleared", wayOut: "kube-controller-manager", unplayed: lagging},
		{site: "reclaim.checks.checkUnclaimed", says: "waiting for Kubernetes to bind it", wayOut: "delete that claim", unplayed: lagging},
	}
}

// mount has the scenario's node say that it uses a volume.
func (b *bed) mount(pv *volume) (unmount func()) {
	node := b.NewNode("node", "")
	b.UpdateStatus(node, func() {
		node.Status.Conditions = []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue}}
		name := corev1.UniqueVolumeName("kubernetes.io/csi/" + b.DriverName + "^" + pv.Spec.CSI.VolumeHandle)
		node.Status.VolumesInUse, node.Status.VolumesAttached = []corev1.UniqueVolumeName{name}, []corev1.AttachedVolume{{Name: name}}
	})
	return func() { b.UpdateStatus(node, func() { node.Status.VolumesInUse = nil }) }
}

func waitsOfAttachments() []wait {
	return []wait{
		{site: "attach.explainUnmountWait", says: "still has the volume mounted", wayOut: wellknown.AnnForceDetach,
			play: func(b *bed) (harness.Object, func()) {
				c, pv := b.bound("data")
				va := b.attach(pv)
				b.mount(pv)
				b.Delete(va)
				return c, then(func() { b.Annotate(va, wellknown.AnnForceDetach, "true") }, b.isGone(va))
			}},
		{site: "attach.detacher.unpublish", says: "an attach went unanswered", wayOut: byItself,
			flags: unanswered("--late-call-wait=8s"),
			play: func(b *bed) (harness.Object, func()) {
				c, pv := b.bound("data")
				b.hangOnce(testdriver.Publish)
				va := b.attach(pv)
				b.Delete(va)
				return c, b.isGone(va)
			}},
		{site: "attach.publisher.awaitEarlierDetach", says: "an earlier detach went unanswered", wayOut: byItself,
			flags: unanswered("--late-call-wait=8s"),
			play: func(b *bed) (harness.Object, func()) {
				c, pv := b.bound("data")
				va := b.attach(pv)
				b.hangOnce(testdriver.Unpublish)
				b.Delete(va)
				b.WaitGone(va)
				return c, b.isAttached(b.Attachment(pv, b.NewNode("node", "")))
			}},
	}
}

// vanished leaves a volume published without an attachment, and its detach failing.
func (b *bed) vanished() (*claim, *volume) {
	c, pv := b.bound("data")
	va := b.attach(pv)
	failing := b.refuse(testdriver.Unpublish, codes.Internal)
	b.Erase("volumeattachments/" + va.Name)
	b.WaitHit(failing)
	return c, pv
}

// withoutAttacher leaves the attacher's journal to a process that does not run that role.
func (b *bed) withoutAttacher() (restore func()) {
	all := b.sidecar.Args
	b.sidecar.Args = append(slices.DeleteFunc(slices.Clone(all), func(arg string) bool { return arg == "--controllers=all" }),
		"--controllers=provisioner")
	b.sidecar.Restart()
	return func() {
		b.sidecar.Args = all
		b.sidecar.Restart()
	}
}

func (b *bed) failAttacherJournal(verb string) *proxy.Injected {
	isAttachers := func(r proxy.Request) bool { return r.Name == wellknown.AttacherJournalName(b.DriverName, "") }
	return b.api.Inject(proxy.Fault{Verb: verb, Resource: "configmaps", Match: isAttachers, Status: http.StatusInternalServerError})
}

func waitsOfVanishedAttachments() []wait {
	return []wait{
		{site: "vanished.Tracker.AwaitDetached", says: "still being detached from node", wayOut: "kubectl outrigger dismiss",
			play: func(b *bed) (harness.Object, func()) {
				c, pv := b.vanished()
				b.Driver.DropAttachment(pv.Spec.CSI.VolumeHandle, harness.NodeID(b.NewNode("node", "")))
				va := b.Attachment(pv, b.Node("other", ""))
				return c, then(b.dismisses(c), func() { b.WaitEvent(c, wellknown.ReasonDetachFailed, "Gave up", "dismissed") }, b.isAttached(va))
			}},
		{site: "vanished.Reader.Known", says: "still attached to node", wayOut: "kubectl outrigger dismiss",
			play: func(b *bed) (harness.Object, func()) {
				c, pv := b.vanished()
				b.Delete(c)
				return pv, then(b.Driver.Heal, b.isGone(pv))
			}},
		{site: "vanished.Reader.Confirm", says: "may still be attached", wayOut: "check that an Outrigger runs as the attacher",
			play: func(b *bed) (harness.Object, func()) {
				c, pv := b.vanished()
				restore := b.withoutAttacher()
				b.Delete(c)
				return pv, then(b.Driver.Heal, restore, b.isGone(pv))
			}},
		{site: "vanished.Reader.Confirm", says: "until the attacher's journal can be read", wayOut: "Check the API server",
			play: func(b *bed) (harness.Object, func()) {
				c, pv := b.bound("data")
				b.withoutAttacher()
				unreadable := b.failAttacherJournal("get")
				b.Delete(c)
				return pv, then(unreadable.Remove, b.isGone(pv))
			}},
		{site: "vanished.openRecords.open", says: "for the attacher's journal", wayOut: "attaching goes on without it",
			play: func(b *bed) (harness.Object, func()) {
				b.attach(b.PV("first"))
				c, pv := b.bound("data")
				unwritable := b.failAttacherJournal("update")
				return c, then(unwritable.Remove, b.isAttached(b.Attachment(pv, b.NewNode("node", ""))))
			}},
		{site: "vanished.Tracker.checkInherited", says: "certain that nothing uses the volume there", wayOut: "Check the API server",
			play: func(b *bed) (harness.Object, func()) {
				c, pv := b.vanished()
				b.sidecar.Restart()
				b.WaitCalls(testdriver.Unpublish, b.Driver.Count(testdriver.Unpublish)+1)
				b.api.Inject(proxy.Fault{Verb: "list", Resource: "volumeattachments", Status: http.StatusInternalServerError})
				return c, then(b.api.Heal, b.Driver.Heal, b.deletes(c), b.isGone(pv))
			}},
	}
}

func waitsOfResizes() []wait {
	hasGrown := func(b *bed, c *claim, size string) func() { return func() { b.WaitCapacity(c, size) } }
	return []wait{
		{site: "resize.expand.explainRounding", says: "rounded a request of 15G down", wayOut: "ask for a larger size",
			play: func(b *bed) (harness.Object, func()) {
				b.roundDown()
				c, _ := b.bound("data")
				b.Resize(c, "15G")
				b.WaitCapacity(c, "13Gi")
				return c, then(func() { b.Resize(c, "14Gi") }, hasGrown(b, c, "14Gi"))
			}},
		{site: "resize.expand.awaitNode", says: "once its node has grown the file system", wayOut: "restart the pod",
			other: testdriver.CapNodeExpand,
			play: func(b *bed) (harness.Object, func()) {
				c, pv := b.bound("data")
				va := b.attach(pv)
				b.Resize(c, "2Gi")
				b.waitForNode(c, pv, "2Gi")
				b.Resize(c, "3Gi")
				return c, then(b.deletes(va), func() { b.waitForNode(c, pv, "3Gi") })
			}},
		{site: "resize.offline.awaitDetach", says: "only while it is detached", wayOut: "stop the pod",
			other: testdriver.CapOfflineOnly,
			play: func(b *bed) (harness.Object, func()) {
				c, pv := b.bound("data")
				va := b.attach(pv)
				b.Resize(c, "2Gi")
				return c, then(b.deletes(va), hasGrown(b, c, "2Gi"))
			}},
		{site: "resize.offline.expansionGoesFirst", says: "the volume is first expanded", wayOut: "one try of that has ended",
			other: testdriver.CapOfflineOnly, flags: []string{"--timeout=5m"},
			play: func(b *bed) (harness.Object, func()) {
				c, pv := b.bound("data")
				va := b.attach(pv)
				b.Resize(c, "2Gi")
				b.waitWarning(c)
				growing := b.hang(testdriver.Expand)
				b.Delete(va)
				b.WaitHit(growing)
				return c, then(growing.Remove, b.isAttached(b.Attachment(pv, b.Node("other", ""))))
			}},
	}
}

// restoreInDoubt returns a snapshot that has been deleted, after a claim whose restore from it failed.
func (b *bed) restoreInDoubt() *snapshotv1.VolumeSnapshot {
	snapshot, _ := b.snapshot()
	b.WaitReady(snapshot)
	b.refuse(testdriver.Create, codes.Internal)
	restore := b.Claim("restore", b.Class("restores"), harness.RestoreOf(snapshot))
	b.waitWarning(restore)
	b.Delete(restore)
	b.WaitGone(restore)
	return snapshot
}

func waitsOfSnapshots() []wait {
	return []wait{
		{site: "snapshot.progress.awaitReady", says: "still making it ready", wayOut: "delete the VolumeSnapshot",
			play: func(b *bed) (harness.Object, func()) {
				b.Driver.SetUploading(true)
				snapshot, _ := b.snapshot()
				return snapshot, then(b.deletes(snapshot), b.isGone(snapshot))
			}},
		{site: "snapshot.progress.awaitLateCreate", says: "could still make the snapshot again", wayOut: byItself,
			flags: unanswered("--late-call-wait=8s"),
			play: func(b *bed) (harness.Object, func()) {
				b.hangOnce(testdriver.CreateSnapshot)
				snapshot, _ := b.snapshot()
				b.WaitReady(snapshot)
				b.Delete(snapshot)
				return snapshot, b.isGone(snapshot)
			}},
		{site: "snapshot.heldForOwner", says: "is held until VolumeSnapshot", wayOut: "Then delete that",
			play: func(b *bed) (harness.Object, func()) {
				snapshot, _ := b.snapshot()
				b.WaitReady(snapshot)
				b.Delete(harness.ContentOf(snapshot))
				return snapshot, then(b.deletes(snapshot), b.isGone(harness.ContentOf(snapshot)))
			}},
		{site: "snapshot.checker.waitFor", says: "names it too", wayOut: "deletionPolicy to Retain",
			play: func(b *bed) (harness.Object, func()) {
				handle := b.Driver.AddSnapshot(testdriver.Snapshot{})
				keeper, _ := b.owned("keeper", handle, func(c *content) { c.Spec.DeletionPolicy = snapshotv1.VolumeSnapshotContentRetain })
				c := b.imported("expired", handle)
				b.waitReady(keeper)
				b.waitReady(c)
				b.remove(c)
				return c, then(func() { b.Patch(c, `{"spec": {"deletionPolicy": "Retain"}}`) }, b.isGone(c))
			}},
		{site: "records.Restores.use", says: "a volume restored from it, may be unfinished", wayOut: "kubectl outrigger dismiss",
			play: func(b *bed) (harness.Object, func()) {
				snapshot := b.restoreInDoubt()
				b.Delete(snapshot)
				return snapshot, then(b.dismisses(snapshot), b.isGone(snapshot))
			}},
		{site: "snapshot.checker.waitForFinalizer", says: "may be unfinished", wayOut: "remove it yourself",
			play: func(b *bed) (harness.Object, func()) {
				snapshot := b.restoreInDoubt()
				b.sidecar.Args[slices.Index(b.sidecar.Args, "--controllers=all")] = "--controllers=snapshotter"
				b.sidecar.Restart()
				b.Delete(snapshot)
				isProvisioners := func(finalizer string) bool { return finalizer == wellknown.FinalizerSnapshotSource }
				remove := func() {
					b.Update(snapshot, func() { snapshot.Finalizers = slices.DeleteFunc(snapshot.Finalizers, isProvisioners) })
				}
				return snapshot, then(remove, b.isGone(snapshot))
			}},
	}
}

func waitsOfRecycling() []wait {
	const needsKubelet = "it needs a stand-in for the kubelet, as the recycler's own scenarios have"
	return []wait{
		{site: "recycle.recycler.take", says: "confirm that no pod uses claim", wayOut: "delete the pods", unplayed: needsKubelet},
		{site: "recycle.recycler.claimIsGone", says: "to update the PV's phase", wayOut: "starts by itself", unplayed: lagging},
		{site: "recycle.recycler.claimIsGone", says: "not recycled while its claim", wayOut: "delete that claim", unplayed: lagging},
		{site: "recycle.recycler.wipe", says: "to bind scratch claim", wayOut: "kube-controller-manager", unplayed: lagging},
		{site: "recycle.recycler.watchPod", says: "wiping the volume in pod", wayOut: "start the wipe again", unplayed: needsKubelet},
		{site: "recycle.recycler.watchPod", says: "the previous pod", wayOut: "start the wipe again", unplayed: needsKubelet},
		{site: "recycle.recycler.finish", says: "to release it from the scratch claim", wayOut: "kube-controller-manager", unplayed: lagging},
		{site: "recycle.store.remove", says: "to go", wayOut: "Check its finalizers", unplayed: needsKubelet},
	}
}
