package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/harness"
)

// fate is what happens to a claim before it is used. It starts the claim's name.
type fate string

const (
	ordinary  fate = "ordinary"
	abandoned fate = "abandoned"
	recreated fate = "recreated"
	moved     fate = "moved"
	// namesake is recreated, on storage that the two claims share, and the first never gets a PV.
	namesake fate = "namesake"
	// remade is bound and written to, and then deleted and applied again, up to three times.
	remade fate = "remade"
)

// life is one claim's way from creation to deletion. It runs beside many others, so it
// uses the API client and the watches, and never a method that fails the test.
type life struct {
	*world
	ctx  context.Context
	dice *rand.Rand

	habit habit
	// manifest is what each claim of this life is created from.
	manifest, claim *corev1.PersistentVolumeClaim
	pv              *corev1.PersistentVolume
	// free ends what keeps the sidecar from the volume of an earlier claim of this name. It is nil if there is none.
	free func() error
}

func (w *world) live(ctx context.Context, i int) {
	l := &life{world: w, dice: w.random(i)}
	f, patience := l.plan(i), w.patience
	if f == remade {
		patience *= 2
	}
	ctx, cancel := context.WithTimeoutCause(ctx, patience, errors.New("out of patience"))
	defer cancel()
	l.ctx = ctx
	if err := l.run(f, fmt.Sprintf("%s-%d", f, i)); err != nil {
		w.report.problem(stuck, "claim %s (%s): %v", l.claim.Name, l.claim.UID, err)
	}
	w.report.add("lifecycles", 1)
	w.report.add("lifecycles: "+string(f), 1)
	w.report.add("habits: "+l.habit.name, 1)
}

// plan chooses the habit and returns the fate.
func (l *life) plan(i int) fate {
	// Every batch of the run needs an abandoned claim for a kill to aim at.
	f := abandoned
	if i%5 != 0 {
		f = []fate{recreated, moved, ordinary}[min(l.dice.IntN(16), 2)]
	}
	l.habit = l.noHabit
	switch {
	case i%10 == 3:
		l.habit, f = l.tagged[i/10%len(l.tagged)], remade
	case i%10 == 1 && !l.plain:
		l.habit, f = l.sharing[i/10%len(l.sharing)], namesake
	case i%5 == 2 && !l.plain:
		l.habit, f = l.sharing[i/5%len(l.sharing)], remade
	case l.chance(0.5):
		l.habit = l.habits[l.dice.IntN(len(l.habits))]
	}
	return f
}

func (l *life) chance(p float64) bool { return l.dice.Float64() < p }
func (l *life) node() *corev1.Node    { return l.nodes[l.dice.IntN(len(l.nodes))] }

func (l *life) run(f fate, name string) error {
	switch {
	case f == abandoned && l.habit == l.noHabit && l.chance(0.3):
		l.claim = l.s.NewClaim(name, l.changing)
	case f == moved || f != namesake && l.chance(0.4):
		l.claim = l.s.NewClaim(name, l.habit.late, harness.OnNode(l.node()))
	default:
		l.claim = l.s.NewClaim(name, l.habit.immediate)
	}
	if l.habit.manyNodes {
		harness.Modes(corev1.ReadWriteMany)(l.claim)
	}
	if err := l.begin(f); err != nil || f == abandoned {
		return err
	}
	if err := l.moveIn(); err != nil {
		return err
	}
	for n := l.dice.IntN(3); f == remade && n >= 0; n-- {
		if err := l.remake(); err != nil {
			return err
		}
	}
	if l.free != nil && l.chance(0.25) {
		return l.keepBeforeEarlier()
	}
	if err := l.freeEarlier(); err != nil {
		return err
	}
	return l.work()
}

// moveIn waits for the claim's volume, and writes to it.
func (l *life) moveIn() error {
	if err := l.awaitBound(); err != nil {
		return err
	}
	if !l.s.Driver.HasDirectory(l.handle()) || l.s.Driver.Write(l.handle(), l.data()) != nil {
		l.lose(l.handle(), l.data(), "its storage was deleted before the claim could write")
	}
	return nil
}

// work is all that follows once the last claim of a name has its volume.
func (l *life) work() error {
	if err := l.resize(); err != nil {
		return err
	}
	finishSnapshot, err := l.snapshot()
	if err != nil {
		return err
	}
	if err := l.useAndEnd(); err != nil {
		return err
	}
	return finishSnapshot()
}

func (l *life) useAndEnd() (err error) {
	switch use := l.dice.IntN(20); {
	case l.habit.manyNodes:
		err = l.attachTwice()
	case use < 5:
		err = l.useInPods()
	case use < 12:
		err = l.attachByHand()
	case use < 13:
		// Its source goes while it may still be in doubt.
		clone := &life{world: l.world, ctx: l.ctx, dice: l.dice, habit: l.habit}
		clone.claim = l.newCopy("clone-of-"+l.claim.Name, harness.CloneOf(l.claim))
		l.report.add("clones", 1)
		err = clone.begin(abandoned)
	case use < 14:
		return l.endWhileAttached()
	}
	if err != nil {
		return err
	}
	return l.end()
}

// begin creates the claim, and lets its fate strike about when the driver is asked for the volume.
func (l *life) begin(f fate) error {
	l.manifest = l.claim
	if l.habit.shares {
		l.sharers.Store(l.claim.Name, true)
	}
	if f == namesake {
		return l.beginAsNamesake()
	}
	asked, notify := context.WithTimeout(l.ctx, 5*l.lease)
	defer notify()
	l.onCreate.Store(l.claim.Name, notify)
	defer l.onCreate.Delete(l.claim.Name)
	if err := l.create(); err != nil || f == ordinary || f == remade {
		return err
	}
	if l.chance(0.9) {
		<-asked.Done()
	}
	sleep(l.ctx, l.dice, 100*time.Millisecond)

	switch f {
	case moved:
		return l.selectNode()
	case abandoned:
		return l.deleteClaim()
	default:
		return l.replace()
	}
}

func (l *life) create() error {
	created, err := l.s.Client.CoreV1().PersistentVolumeClaims(l.s.Namespace).Create(l.ctx, l.manifest, metav1.CreateOptions{})
	if err != nil {
		return err
	}
	l.claim = created
	l.claimNames.Store("pvc-"+string(created.UID), created.Name)
	_, err = l.claims.Await(l.ctx, created.Name, nil)
	return err
}

func (l *life) selectNode() error {
	patch := fmt.Appendf(nil, `{"metadata":{"annotations":{%q:%q}}}`, wellknown.AnnSelectedNode, l.node().Name)
	claims := l.s.Client.CoreV1().PersistentVolumeClaims(l.s.Namespace)
	_, err := claims.Patch(l.ctx, l.claim.Name, types.MergePatchType, patch, metav1.PatchOptions{})
	return err
}

// awaitBound stands in for the scheduler: a claim that is handed back gets another node.
func (l *life) awaitBound() error {
	late := l.claim.Annotations[wellknown.AnnSelectedNode] != ""
	for answered := ""; ; {
		claim, err := l.claims.Await(l.ctx, l.claim.Name, func(c *corev1.PersistentVolumeClaim) bool {
			handedBack := late && c.Annotations[wellknown.AnnSelectedNode] == "" && c.ResourceVersion != answered
			return c.UID == l.claim.UID && (harness.IsBound(c) || handedBack)
		})
		if err != nil {
			return err
		}
		if harness.IsBound(claim) {
			l.pv, err = l.pvs.Await(l.ctx, claim.Spec.VolumeName, nil)
			return err
		}
		answered = claim.ResourceVersion
		l.report.add("claims handed back to the scheduler", 1)
		sleep(l.ctx, l.dice, l.timeout()/2)
		if err := l.selectNode(); err != nil {
			return err
		}
	}
}

func (l *life) deleteClaim() error {
	return l.s.Client.CoreV1().PersistentVolumeClaims(l.s.Namespace).Delete(l.ctx, l.claim.Name, metav1.DeleteOptions{})
}

// useInPods leaves attaching to the attach-detach controller. A second pod, on another node, waits
// for the first one's detach: while that controller is unsure of an attachment, it asks for a second.
func (l *life) useInPods() error {
	pods := l.s.Client.CoreV1().Pods(l.s.Namespace)
	for i, n := range l.dice.Perm(len(l.nodes))[:1+l.dice.IntN(2)] {
		pod, err := pods.Create(l.ctx, l.s.NewPod(fmt.Sprintf("%s-%d", l.claim.Name, i), l.nodes[n], l.claim), metav1.CreateOptions{})
		if err != nil {
			return err
		}
		l.report.add("pods", 1)
		va := l.s.NewAttachment(l.pv, l.nodes[n])
		if err := l.awaitAttached(va, l.nodes[n]); err != nil {
			return err
		}
		// A real pod runs only once that controller has seen the attach succeed. If the pod
		// goes while it is backing off from an error, it may never delete the attachment.
		if _, err := l.nodeStates.Await(l.ctx, l.nodes[n].Name, func(node *corev1.Node) bool {
			isOurs := func(v corev1.AttachedVolume) bool { return strings.HasSuffix(string(v.Name), "^"+l.handle()) }
			return slices.ContainsFunc(node.Status.VolumesAttached, isOurs)
		}); err != nil {
			return err
		}
		if err := pods.Delete(l.ctx, pod.Name, metav1.DeleteOptions{}); err != nil {
			return err
		}
		if err := l.attachments.AwaitGone(l.ctx, va.Name); err != nil {
			return err
		}
	}
	return nil
}

// attachByHand does what the attach-detach controller never does: it may detach before the attach has ended.
func (l *life) attachByHand() error {
	for range 1 + l.dice.IntN(2) {
		wait := l.chance(0.6)
		va, err := l.attach(l.node(), wait)
		if err != nil {
			return err
		}
		end := l.detach
		if !wait && l.chance(0.5) {
			end = l.vanish
		}
		if err := end(va); err != nil {
			return err
		}
	}
	return nil
}

// attachTwice holds a shared volume on two nodes, for long enough that it may be listed.
func (l *life) attachTwice() error {
	var attachments []*storagev1.VolumeAttachment
	for _, n := range l.dice.Perm(len(l.nodes))[:2] {
		va, err := l.attach(l.nodes[n], true)
		if err != nil {
			return err
		}
		attachments = append(attachments, va)
	}
	sleep(l.ctx, l.dice, 3*reconcileSync)
	return errors.Join(l.detach(attachments[0]), l.detach(attachments[1]))
}

func (l *life) attach(node *corev1.Node, wait bool) (*storagev1.VolumeAttachment, error) {
	va, err := l.s.Client.StorageV1().VolumeAttachments().Create(l.ctx, l.s.NewAttachment(l.pv, node), metav1.CreateOptions{})
	if err != nil {
		return nil, err
	}
	l.report.add("attachments made by hand", 1)
	if wait {
		return va, l.awaitAttached(va, node)
	}
	_, err = l.attachments.Await(l.ctx, va.Name, nil)
	sleep(l.ctx, l.dice, l.timeout()/2)
	return va, err
}

func (l *life) awaitAttached(va *storagev1.VolumeAttachment, node *corev1.Node) error {
	if _, err := l.attachments.Await(l.ctx, va.Name, harness.IsAttached); err != nil {
		return err
	}
	sleep(l.ctx, l.dice, l.timeout()/2)
	if nodes := l.s.Driver.PublishedTo(l.handle()); !slices.Contains(nodes, harness.NodeID(node)) {
		l.report.problem(unsafe, "%s counts as attached to %s, but is published to %q", l.handle(), node.Name, nodes)
	}
	return nil
}

func (l *life) detach(va *storagev1.VolumeAttachment) error {
	if err := l.s.Client.StorageV1().VolumeAttachments().Delete(l.ctx, va.Name, metav1.DeleteOptions{}); err != nil {
		return err
	}
	return l.attachments.AwaitGone(l.ctx, va.Name)
}

// vanish ends a young attachment as a delete does that races with the adding of its finalizer.
func (l *life) vanish(va *storagev1.VolumeAttachment) error {
	if err := l.s.TryErase("volumeattachments/" + va.Name); err != nil {
		return err
	}
	l.report.add("attachments that vanished", 1)
	return l.attachments.AwaitGone(l.ctx, va.Name)
}

func (l *life) handle() string { return l.pv.Spec.CSI.VolumeHandle }

// data is what the claim's user writes.
func (l *life) data() string { return l.claim.Name + " " + string(l.claim.UID) }

func (l *life) endWhileAttached() error {
	va, err := l.attach(l.node(), true)
	if err != nil {
		return err
	}
	l.report.add("endings: claim deleted while attached", 1)
	if err := l.deleteClaim(); err != nil {
		return err
	}
	l.linger("attached")
	if err := l.detach(va); err != nil {
		return err
	}
	return l.awaitEnd()
}

// linger gives a wrong deletion time to happen.
func (l *life) linger(why string) {
	sleep(l.ctx, l.dice, l.lease)
	l.expectData(l.handle(), l.data(), why)
}

func (l *life) end() error {
	linger := func(why string) func() error { return func() error { l.linger(why); return nil } }
	switch l.dice.IntN(15) {
	case 0:
		return l.endWith("PV deleted first", l.deletePV, linger("bound"), l.deleteClaim)
	case 1:
		return l.endWith("retained for a while", l.retain, l.deleteClaim, linger("retained"), l.stopRetaining)
	case 2:
		return l.endWith("retained for good", l.keep, l.deleteClaim, l.deletePV)
	default:
		return l.endWith("claim deleted", l.deleteClaim)
	}
}

func (l *life) endWith(ending string, steps ...func() error) error {
	l.expectData(l.handle(), l.data(), "bound")
	l.report.add("endings: "+ending, 1)
	for _, step := range steps {
		if err := step(); err != nil {
			return err
		}
	}
	return l.awaitEnd()
}

func (l *life) deletePV() error {
	return l.s.Client.CoreV1().PersistentVolumes().Delete(l.ctx, l.pv.Name, metav1.DeleteOptions{})
}

func (l *life) retain() error        { return l.setPolicy(corev1.PersistentVolumeReclaimRetain) }
func (l *life) stopRetaining() error { return l.setPolicy(corev1.PersistentVolumeReclaimDelete) }

// keep retains the volume, whose data must then be there at the end of the run.
func (l *life) keep() error {
	l.kept.Store(l.handle(), l.data())
	l.keptClaims.Store(l.claim.Name, true)
	return l.retain()
}

func (l *life) setPolicy(policy corev1.PersistentVolumeReclaimPolicy) error {
	patch := fmt.Appendf(nil, `{"spec":{"persistentVolumeReclaimPolicy":%q}}`, policy)
	_, err := l.s.Client.CoreV1().PersistentVolumes().Patch(l.ctx, l.pv.Name, types.MergePatchType, patch, metav1.PatchOptions{})
	return err
}

// awaitEnd waits until the PV is gone, or the sidecar has retained it. A restored record may bring its name back.
func (l *life) awaitEnd() error {
	for {
		pv, exists := l.pvs.Get(l.pv.Name)
		if !exists || pv.UID != l.pv.UID || isRetained(pv) {
			return nil
		}
		if l.ctx.Err() != nil {
			return fmt.Errorf("PV %s stays %s (%s): %w", pv.Name, pv.Status.Phase, pv.Status.Message, context.Cause(l.ctx))
		}
		time.Sleep(100 * time.Millisecond)
	}
}
