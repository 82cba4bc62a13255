package reclaim

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/provision/turn"
	"github.com/csi-outrigger/outrigger/pkg/internal/inuse"
	"github.com/csi-outrigger/outrigger/pkg/internal/mark"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
	"github.com/csi-outrigger/outrigger/pkg/internal/report"
	"github.com/csi-outrigger/outrigger/pkg/internal/sharing"
	"github.com/csi-outrigger/outrigger/pkg/internal/translate"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// keeper has the steps for a PV that is kept for now: in the trash, or because another needs its storage.
type keeper struct {
	cluster      *cluster.Cluster
	places       places
	notes        *notebook
	marks        *marker
	announce     announcer
	turns        *turn.Gate
	setFinalizer func(ctx context.Context, pv *corev1.PersistentVolume, present bool) (*corev1.PersistentVolume, error)
}

// clockCheck is how often a long wait looks at the clock, since timers stand still while a machine sleeps.
const clockCheck = 10 * time.Minute

func (k *keeper) enterTrash(ctx context.Context, pv *corev1.PersistentVolume) error {
	if k.places.judge(pv).Step == sharing.MarkInTrash {
		return lookAgain(k.marks.review(ctx, pv))
	}
	given, delayed := translate.DelayOf(pv, k.cluster.ClassOf(pv))
	if !delayed {
		return queue.Racef("the class has changed")
	}
	if _, err := translate.ParseDuration(given.Value); err != nil {
		return unreadableDelay(pv, given, err)
	}
	return cluster.IgnoreNotFound(k.marks.keepInTrash(ctx, pv, nil))
}

// deadlineAfter counts from now and rounds up: the wait is never shorter than promised, and never
// ends unannounced. A period that cannot be read gives a deadline that cannot either, which keeps its volume.
func deadlineAfter(period string) string {
	delay, err := translate.ParseDuration(period)
	if err != nil {
		return "unknown"
	}
	return time.Now().Add(delay + time.Second - 1).UTC().Format(time.RFC3339)
}

func unreadableDelay(pv *corev1.PersistentVolume, given translate.Delay, err error) error {
	class := translate.ClassOfVolume(pv)
	what, hint := "its annotation", "Correct it to a period such as 7d. The volume can be deleted at once if you remove it or set it to 0"
	if given.FromClass {
		what, hint = "StorageClass "+class+"'s", "Correct the class, or give the PV that annotation, with a period such as 7d"
	}
	return queue.Retryf("the volume is kept, because %s %s cannot be read: %w", what, wellknown.AnnDeleteAfter, err).
		WithHint(hint).
		WakeOn(topicClass(class))
}

// clearMarks is for a PV that has a claim again, or is a copy of the one that they were written on.
func (k *keeper) clearMarks(ctx context.Context, pv *corev1.PersistentVolume) error {
	if err := k.marks.setPolicy(ctx, pv, "", cluster.Metadata{Annotations: mark.Clear(pv)}); err != nil {
		return cluster.IgnoreNotFound(err)
	}
	if _, hadDeadline := pv.Annotations[wellknown.AnnDeleteAt]; !hadDeadline {
		return nil
	}
	why := fmt.Sprintf("The PV is %s again, so it will not be deleted.", pv.Status.Phase)
	if pv.Status.Phase != corev1.VolumeBound && pv.Status.Phase != corev1.VolumeAvailable {
		why = "The PV's deadline is removed, because it was set for another claim, or for the PV that this is a copy of."
	}
	k.announce.reporter.Normal(report.Volume(pv), wellknown.ReasonVolumeDelete,
		fmt.Sprintf("%s Its reclaim policy stays %s.", why, pv.Spec.PersistentVolumeReclaimPolicy))
	return nil
}

func (k *keeper) waitInTrash(ctx context.Context, pv *corev1.PersistentVolume) error {
	if k.places.judge(pv).Step != sharing.Leave {
		return lookAgain(k.marks.review(ctx, pv))
	}
	if mark.LackOwner(pv) {
		return lookAgain(k.marks.setPolicy(ctx, pv, "", cluster.Metadata{Annotations: mark.Own(pv)}))
	}
	marks := mark.Of(pv)
	deadline, err := time.Parse(time.RFC3339, marks.Deadline)
	if err != nil {
		cause := fmt.Errorf("the volume is kept, because its annotation %s is not a time such as 2030-01-31T12:00:00Z", wellknown.AnnDeleteAt)
		return queue.Retry(cause).WithHint("Remove it to keep the volume for good. If you correct it, the volume is deleted at that time")
	}
	kept := fmt.Errorf("the volume is kept until %s, then deleted", deadline.UTC().Format(time.RFC3339))
	if len(marks.SupersededBy) > 0 {
		kept = fmt.Errorf("%w unless another PV needs its storage. It shares that with %s, so the trash cannot keep its data apart",
			kept, listPVs(marks.SupersededBy))
	}
	return queue.Wait(kept).
		WithHint("To restore it, run `kubectl outrigger restore " + pv.Name + "`. To change the wait, see `kubectl outrigger trash --help`").
		After(max(min(time.Until(deadline), clockCheck), time.Millisecond))
}

func (k *keeper) waitSuperseded(ctx context.Context, pv *corev1.PersistentVolume) error {
	switch verdict := k.places.judge(pv); {
	case verdict.Step == sharing.Remove:
		return k.removeSuperseded(ctx, pv, verdict.WaitsFor)
	case verdict.Step != sharing.Leave:
		return lookAgain(k.marks.review(ctx, pv))
	case pv.DeletionTimestamp != nil:
		return k.giveUpSuperseded(ctx, pv)
	case slices.Contains(pv.Finalizers, wellknown.FinalizerProvisioner):
		// Without it, whoever wants to be rid of the PV alone can just delete it.
		_, err := k.setFinalizer(ctx, pv, false)
		return lookAgain(err)
	}
	return k.explainSuperseded(pv)
}

// removeSuperseded lets a PV go without a call. Its heir has the very same volume, and will delete it.
func (k *keeper) removeSuperseded(ctx context.Context, pv *corev1.PersistentVolume, heir []string) error {
	if attached := k.cluster.Attachments.ByIndex(cluster.OfVolume(pv.Name)); len(attached) > 0 {
		cause := fmt.Errorf("%s has the same volume, so this PV goes once it is detached from node %s", listPVs(heir), attached[0].Spec.NodeName)
		return queue.Wait(cause).WithHint("Stop the pod that uses it there").WakeOn(inuse.Topic(k.cluster.Scope.Handle(pv)))
	}
	if err := k.letGo(ctx, pv, heir); err != nil {
		return err
	}
	// Conditional, so that a restore and this cannot both win.
	pv = k.cluster.Volumes.Get(pv.Name)
	if pv == nil || !mark.IsSuperseded(pv) {
		return nil
	}
	unchanged := metav1.DeleteOptions{Preconditions: &metav1.Preconditions{UID: &pv.UID, ResourceVersion: &pv.ResourceVersion}}
	if err := k.cluster.Client.CoreV1().PersistentVolumes().Delete(ctx, pv.Name, unchanged); cluster.IgnoreNotFound(err) != nil {
		return err
	}
	k.notes.update(pv, func(n *notes) { n.pvDeleted = true })
	klog.FromContext(ctx).Info("Removed a PV whose volume another has", "pv", pv.Name, "other", heir[0])
	return nil
}

// giveUpSuperseded is for a PV that someone has deleted.
func (k *keeper) giveUpSuperseded(ctx context.Context, pv *corev1.PersistentVolume) error {
	if err := k.announce.warnGivenUp(ctx, pv, "it shares its storage with "+listPVs(mark.Of(pv).SupersededBy)); err != nil {
		return err
	}
	return k.letGo(ctx, pv, nil)
}

// letGo has those who wait for a superseded PV wait for the same as it does, and for its heirs. Then nothing holds the PV.
func (k *keeper) letGo(ctx context.Context, pv *corev1.PersistentVolume, heirs []string) error {
	leaver := sharing.Departure{Volume: k.places.describe(pv)}
	leaver.WaitsFor = append(leaver.WaitsFor, heirs...)
	if err := k.marks.handOver(ctx, leaver, leaver.Place); err != nil || !slices.Contains(pv.Finalizers, wellknown.FinalizerProvisioner) {
		return err
	}
	_, err := k.setFinalizer(ctx, pv, false)
	return err
}

func (k *keeper) explainSuperseded(pv *corev1.PersistentVolume) error {
	waitsFor := mark.Of(pv).SupersededBy
	wait := queue.Waitf("the volume is kept until that of %s is deleted, which has the same storage", listPVs(waitsFor)).
		WithHint(supersededAdvice(pv)).
		After(clockCheck)
	isThere := func(name string) bool {
		return k.cluster.Volumes.Get(name) != nil || k.turns.Holds(name)
	}
	if gone := slices.DeleteFunc(waitsFor, isThere); len(gone) > 0 {
		wait.Err = fmt.Errorf("the volume is kept, because its storage may still hold the data of %s, which is gone", listPVs(gone))
		if slices.Contains(gone, sharing.Others) {
			wait.Err = errors.New("the volume is kept, because more PVs have had its storage than Outrigger can keep track of")
		}
		wait.Hint = "Leave its policy Retain, since Delete erases all that is left there. " + removalAdvice(pv)
	}
	return wait
}
