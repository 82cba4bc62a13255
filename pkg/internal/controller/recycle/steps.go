package recycle

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	storagehelpers "k8s.io/component-helpers/storage/volume"
	"k8s.io/klog/v2"

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/inuse"
	"github.com/csi-outrigger/outrigger/pkg/internal/mark"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
	"github.com/csi-outrigger/outrigger/pkg/internal/report"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// notes is what is remembered of one PV between reconciles. Losing it repeats a message or a wait, no more.
type notes struct {
	// claim is the claimRef's UID, and since is when it was first seen released.
	claim types.UID
	since time.Time
	// failedPod is the last pod whose failure was reported, and failure is why it failed.
	failedPod types.UID
	failure   string
	// forwarded holds the resource version of each pod event that the PV has got.
	forwarded map[types.UID]string
}

func (r *recycler) reconcile(ctx context.Context, name string) error {
	if r.notes.Get(name) == nil {
		r.notes.Set(name, &notes{})
	}
	var err error
	switch pv := r.config.Cluster.Volumes.Get(name); stageOf(pv, r.config.Namespace) {
	case stageNone:
		err = r.withdraw(ctx, name, pv)
	case stageReleased:
		err = r.take(ctx, pv)
	case stageWiping:
		err = r.wipe(ctx, pv)
	case stageWiped:
		err = r.finish(ctx, pv)
	}
	if apierrors.IsConflict(err) {
		return again()
	}
	if err == nil {
		r.notes.Delete(name)
		r.reporter.Resolve(name)
	}
	return err
}

// take gives a released PV to a scratch claim.
func (r *recycler) take(ctx context.Context, pv *corev1.PersistentVolume) error {
	ref, since := pv.Spec.ClaimRef, r.claimLost(pv)
	if namesScratchClaim(pv, r.config.Namespace) && basisOf(pv).wiping != ref.UID {
		// A PV that was made anew under its old name can be bound by the old one's scratch claim.
		return queue.Retryf("not recycled, and the data is kept: it was bound to scratch claim %s/%s, but not by the recycler",
			ref.Namespace, ref.Name).
			WithHint("Check the data, then remove the PV's claimRef to make it Available as it is")
	}
	if r.store.hasLeftovers(pv.Name) {
		if err := r.unchanged(ctx, pv.Name, pv); err != nil {
			return err
		}
		return r.store.clear(ctx, pv.Name)
	}
	if err := r.check(pv); err != nil {
		return err
	}
	// Kubernetes moves on from Released to Failed only when no pod uses the old claim.
	// For a driver without attachments nothing else would tell.
	if pv.Status.Phase != corev1.VolumeFailed {
		cause := fmt.Errorf("waiting for Kubernetes to confirm that no pod uses claim %s/%s", ref.Namespace, ref.Name)
		return await(pv.Name, since, queue.Wait(cause).
			WithHint(keepData+". It is wiped once you delete the pods that still name that claim; without any, check kube-controller-manager"))
	}
	if err := r.claimIsGone(ctx, pv, since); err != nil {
		return err
	}
	live, err := r.confirm(ctx, pv)
	if err != nil {
		return err
	}
	if live.Status.Phase != corev1.VolumeFailed {
		return again()
	}
	return r.giveToScratchClaim(ctx, live)
}

func (r *recycler) giveToScratchClaim(ctx context.Context, pv *corev1.PersistentVolume) (err error) {
	claim := r.store.claim(pv.Name)
	if claim == nil {
		claim, err = r.store.createClaim(ctx, r.config.newClaim(pv))
	}
	if err != nil {
		return queue.Retryf("cannot create the scratch claim: %w", err).WakeOn(progressOf(pv.Name))
	}
	if r.store.hasLeftovers(pv.Name) {
		return again() // it has changed during the checks
	}
	scratch, uid := report.Claim(claim.Namespace, claim.Name, claim.UID), string(claim.UID)
	if err := r.store.repoint(ctx, pv, &scratch, map[string]*string{wellknown.AnnWiping: &uid, wellknown.AnnWiped: nil}); err != nil {
		return fmt.Errorf("cannot give the PV to the scratch claim: %w", err)
	}
	return again()
}

// claimIsGone guards against a stale phase: an administrator may just have
// pointed the claimRef at a new claim, to save the data.
func (r *recycler) claimIsGone(ctx context.Context, pv *corev1.PersistentVolume, since time.Time) error {
	ref := pv.Spec.ClaimRef
	claim, err := r.config.Cluster.Client.CoreV1().PersistentVolumeClaims(ref.Namespace).Get(ctx, ref.Name, metav1.GetOptions{})
	switch {
	case apierrors.IsForbidden(err):
		// The recycler's own rules cover only its namespace. Kubernetes gets the time to notice such a claim instead.
		if time.Since(since) < patience {
			return await(pv.Name, since, queue.Waitf("waiting for Kubernetes to update the PV's phase").
				WithHint("The wipe starts by itself within "+patience.String()))
		}
	case cluster.IgnoreNotFound(err) != nil:
		return fmt.Errorf("cannot confirm that claim %s/%s is gone: %w", ref.Namespace, ref.Name, err)
	case err == nil && claim.UID == ref.UID:
		return queue.Waitf("not recycled while its claim %s/%s exists", ref.Namespace, ref.Name).
			WithHint(keepData + ", or leave it: Kubernetes binds the two again. Otherwise it is wiped if you delete that claim").
			WakeOn(progressOf(pv.Name))
	}
	return nil
}

// claimLost returns when this process first found the PV without the claim that it refers to.
func (r *recycler) claimLost(pv *corev1.PersistentVolume) time.Time {
	notes := r.notes.Get(pv.Name)
	if notes.claim != pv.Spec.ClaimRef.UID {
		notes.claim, notes.since = pv.Spec.ClaimRef.UID, time.Now()
	}
	return notes.since
}

// maxPodEvents bounds one reading of a pod's events.
const maxPodEvents = 100

// wipe runs pods on a PV's scratch claim until one succeeds.
func (r *recycler) wipe(ctx context.Context, pv *corev1.PersistentVolume) error {
	claim, pod := r.store.claim(pv.Name), r.store.pod(pv.Name)
	if claim == nil || claim.UID != pv.Spec.ClaimRef.UID || claim.DeletionTimestamp != nil {
		// Someone deleted the scratch claim, and nothing proves that the volume is empty.
		return r.take(ctx, pv)
	}
	// The wiping pod's own attachment is no reason to stop.
	problem := refusal(pv, r.inUse.Known(r.volumeFor(pv)))
	switch {
	// A pod that was told to stop may exit with 0 before it is done.
	case pod != nil && (problem != nil || pod.DeletionTimestamp != nil || pod.Annotations[wellknown.AnnWiping] != string(claim.UID)):
		return r.store.removePod(ctx, pod)
	case problem != nil:
		return problem
	case pod != nil:
		return r.watchPod(ctx, pv, pod)
	case claim.Status.Phase != corev1.ClaimBound || claim.Spec.VolumeName != pv.Name:
		cause := fmt.Errorf("waiting for Kubernetes to bind scratch claim %s/%s", claim.Namespace, claim.Name)
		return await(pv.Name, claim.CreationTimestamp.Time, queue.Wait(cause).
			WithHint("Check that claim's events and kube-controller-manager"))
	}
	live, err := r.confirm(ctx, pv)
	if err != nil {
		return err
	}
	if pod, err = r.store.createPod(ctx, r.config.newPod(live, claim)); err != nil {
		return queue.Retryf("cannot create the wiping pod: %w", err).
			WithHint("Check --recycler-pod-template, and the permissions, quota and pod security level in namespace " + r.config.Namespace).
			WakeOn(progressOf(pv.Name))
	}
	return r.watchPod(ctx, pv, pod)
}

func (r *recycler) watchPod(ctx context.Context, pv *corev1.PersistentVolume, pod *corev1.Pod) error {
	notes := r.notes.Get(pv.Name)
	r.forwardEvents(ctx, pv, pod, notes)
	if pod.Status.Phase == corev1.PodSucceeded {
		// This must precede the scratch claim's deletion, which leaves the PV looking like any released one.
		if err := r.store.annotate(ctx, pv, map[string]*string{wellknown.AnnWiped: new(string(pv.Spec.ClaimRef.UID))}); err != nil {
			return fmt.Errorf("cannot record the wipe on the PV: %w", err)
		}
		return again()
	}
	age, limit := time.Since(pod.CreationTimestamp.Time), r.config.deadline(pv)
	failure := failureOf(pod, age, limit)
	switch {
	case failure != "" && notes.failedPod == pod.UID:
		return r.store.removePod(ctx, pod) // only after the backoff, so that its log could be read
	case failure != "":
		notes.failedPod, notes.failure = pod.UID, failure
		return queue.Retryf("the wipe failed: pod %s/%s %s", pod.Namespace, pod.Name, failure).
			WithHint("See the PV's events and the pod's log; delete the pod to try again at once").
			WakeOn(removalOf(pv.Name))
	}
	waiting := queue.Waitf("wiping the volume in pod %s/%s", pod.Namespace, pod.Name)
	if notes.failure != "" {
		waiting = queue.Waitf("%w; the previous pod %s", waiting, notes.failure)
	}
	// Events are polled, and most come in a pod's first seconds.
	pause := min(max(age/4, time.Second), 15*time.Second)
	if limit > 0 {
		pause = min(pause, limit-age)
	}
	return waiting.WithHint("If this lasts, describe that pod; delete it to start the wipe again").
		WakeOn(progressOf(pv.Name), inuse.Topic(r.config.Cluster.Scope.Handle(pv))).
		After(pause).
		KeepBackoff()
}

// forwardEvents copies a pod's new events to its PV. A failure to do so never holds up a wipe.
func (r *recycler) forwardEvents(ctx context.Context, pv *corev1.PersistentVolume, pod *corev1.Pod, notes *notes) {
	list, err := r.config.Cluster.Client.CoreV1().
		Events(pod.Namespace).
		List(ctx, metav1.ListOptions{FieldSelector: "involvedObject.uid=" + string(pod.UID), Limit: maxPodEvents})
	if err != nil {
		klog.FromContext(ctx).V(2).Info("Cannot read the wiping pod's events", "pod", klog.KObj(pod), "err", err)
		return
	}
	slices.SortStableFunc(list.Items, func(a, b corev1.Event) int { return a.CreationTimestamp.Compare(b.CreationTimestamp.Time) })
	seen := map[types.UID]string{}
	for _, event := range list.Items {
		seen[event.UID] = event.ResourceVersion
		if notes.forwarded[event.UID] == event.ResourceVersion {
			continue
		}
		emit := r.reporter.Normal
		if event.Type == corev1.EventTypeWarning {
			emit = r.reporter.Warning
		}
		emit(report.Volume(pv), wellknown.ReasonRecyclerPod, fmt.Sprintf("Pod %s: %s: %s", pod.Name, event.Reason, event.Message))
	}
	notes.forwarded = seen
}

// finish makes a wiped PV Available.
func (r *recycler) finish(ctx context.Context, pv *corev1.PersistentVolume) error {
	if err := r.store.clear(ctx, pv.Name); err != nil {
		return err
	}
	// Until Kubernetes has seen the scratch claim go, it would bind the PV to it again.
	if !released(pv) {
		cause := errors.New("the volume is wiped; waiting for Kubernetes to release it from the scratch claim")
		return await(pv.Name, r.claimLost(pv), queue.Wait(cause).WithHint("Check kube-controller-manager"))
	}
	err := r.store.repoint(ctx, pv, nil,
		map[string]*string{wellknown.AnnWiping: nil, wellknown.AnnWiped: nil, storagehelpers.AnnBoundByController: nil})
	if err != nil {
		return fmt.Errorf("cannot clear the wiped PV's claimRef: %w", err)
	}
	r.reporter.Normal(report.Volume(pv), wellknown.ReasonVolumeRecycled, "The volume was wiped and is available again.")
	return nil
}

// withdraw removes what the recycler made for a PV that is gone (pv is nil) or no longer to be recycled.
func (r *recycler) withdraw(ctx context.Context, name string, pv *corev1.PersistentVolume) error {
	pod := r.store.pod(name)
	if pod != nil || r.store.claim(name) != nil {
		if err := r.unchanged(ctx, name, pv); err != nil {
			return err
		}
	}
	if pod != nil && pod.DeletionTimestamp == nil && pv != nil && pv.Annotations[wellknown.AnnWiped] == "" {
		r.reporter.Warning(report.Volume(pv), wellknown.ReasonRecycleStopped,
			"The wipe was stopped, because the PV's policy or claimRef changed or it is being deleted. Some or all of the data may be gone.")
	}
	if err := r.store.clear(ctx, name); err != nil {
		return err
	}
	r.reporter.Recheck(name)
	// While the claimRef is the scratch claim's, the annotations let a return to Recycle carry on.
	if pv == nil || !marked(pv) || basisOf(pv).claim == basisOf(pv).wiping {
		return nil
	}
	return cluster.IgnoreNotFound(r.store.annotate(ctx, pv, map[string]*string{wellknown.AnnWiping: nil, wellknown.AnnWiped: nil}))
}

func (r *recycler) volumeFor(pv *corev1.PersistentVolume) inuse.Volume {
	isItself := func(other *corev1.PersistentVolume) bool { return other.Name == pv.Name }
	return inuse.Volume{Handle: r.config.Cluster.Scope.Handle(pv), Path: mark.Path(pv), Ignores: isItself}
}

// check says, by the caches, why a wipe must not start.
func (r *recycler) check(pv *corev1.PersistentVolume) error {
	return r.explain(pv, r.inUse.Known(r.volumeFor(pv)))
}

func (r *recycler) explain(pv *corev1.PersistentVolume, uses inuse.Uses) error {
	if err := refusal(pv, uses); err != nil || len(uses) == 0 {
		return err
	}
	return uses[0].Wait(r.config.Cluster.Scope.Handle(pv), queue.Waitf("not recycled, because %s", uses[0].Because).
		WithHint("The wipe starts as soon as "+uses[0].Until).
		KeepBackoff())
}

// unchanged returns nil if the cache is current and still shows pv, which may be nil.
// To a cache that lags, the pod of a wipe that has just begun looks like a leftover.
func (r *recycler) unchanged(ctx context.Context, name string, pv *corev1.PersistentVolume) error {
	if err := r.config.Cluster.Volumes.WaitCurrent(ctx, time.Now()); err != nil {
		return err
	}
	if basisOf(r.config.Cluster.Volumes.Get(name)) != basisOf(pv) {
		return again()
	}
	return nil
}

// confirm repeats check against the API server, and returns the PV as it is there.
func (r *recycler) confirm(ctx context.Context, pv *corev1.PersistentVolume) (*corev1.PersistentVolume, error) {
	uses, err := r.inUse.Confirm(ctx, r.volumeFor(pv), time.Now())
	if err != nil {
		return nil, err
	}
	live, err := r.config.Cluster.Client.CoreV1().PersistentVolumes().Get(ctx, pv.Name, metav1.GetOptions{})
	if cluster.IgnoreNotFound(err) != nil {
		return nil, fmt.Errorf("cannot read the PV: %w", err)
	}
	if err != nil || basisOf(live) != basisOf(pv) {
		return nil, again()
	}
	return live, cmp.Or(r.explain(live, uses), r.check(live))
}
