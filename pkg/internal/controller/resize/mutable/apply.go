package mutable

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	corev1 "k8s.io/api/core/v1"

	"github.com/csi-outrigger/outrigger/pkg/internal/call"
	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/driver"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
	"github.com/csi-outrigger/outrigger/pkg/internal/report"
	"github.com/csi-outrigger/outrigger/pkg/internal/translate"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// One edit of a class can fail for all of its volumes, and whatever mends that wakes them. So they are tried again rarely.
const (
	// afterRefusal is shorter than the life of an Event.
	afterRefusal = 30 * time.Minute
	// afterProblem is for a key that has no value to send.
	afterProblem = 12 * time.Hour
)

// namedKeys is how many keys a message names.
const namedKeys = 4

func (f *Follower) reconcile(ctx context.Context, name string) error {
	end, err := f.modifier.TakeTurn(ctx, name)
	if err != nil {
		return err
	}
	defer end()
	v := f.view.Load()
	if v == nil {
		return queue.Retryf("the claims are being listed").ShowAs(queue.Deferred)
	}
	if pv := f.cluster.Volumes.Get(name); f.follows(v, pv) {
		if err := f.follow(ctx, pv, v.wishFor(pv)); err != nil {
			return err
		}
	}
	f.reporter.Resolve(subject(name))
	f.reporter.Recheck(name)
	return nil
}

func (f *Follower) follow(ctx context.Context, pv *corev1.PersistentVolume, wanted wish) error {
	if err := f.forgetDropped(ctx, pv); err != nil {
		return err
	}
	overridden, err := f.modifier.Overridden(ctx, pv)
	if err != nil {
		return err
	}
	wanted = wanted.without(overridden)
	if changed := wanted.changed(translate.AppliedOf(pv)); len(changed) > 0 {
		if err := f.apply(ctx, pv, wanted, changed); err != nil {
			return err
		}
	}
	return explain(wanted.problem())
}

func (f *Follower) forgetDropped(ctx context.Context, pv *corev1.PersistentVolume) error {
	applied := translate.AppliedOf(pv)
	names := f.droppedFrom(pv, applied)
	if len(names) == 0 {
		return nil
	}
	if err := Store(ctx, f.cluster, pv, applied.Without(names...)); err != nil {
		return err
	}
	f.env.Report.Events.Normal(claimRef(pv), wellknown.ReasonParametersLeft, fmt.Sprintf(
		"StorageClass %s no longer has %s. The volume keeps what it has, since CSI cannot unset a parameter",
		translate.ClassOfVolume(pv), listKeys(names)))
	return nil
}

// explain adds what to do about a key that has no value. The problem may be nil.
func explain(problem error) error {
	if problem == nil || !queue.IsFailure(problem) {
		return problem
	}
	failure := queue.Retry(problem).KeepBackoff().After(afterProblem)
	if missing, isMissing := errors.AsType[*translate.MissingError](problem); isMissing {
		return failure.WithHint(missing.Remedy() + ", or give the class's template a default after :-")
	}
	return failure
}

// apply sends all of the wanted values, which may depend on each other. It leaves out those of the attributes class:
// with them, EBS would change the disk back if someone had tuned it by hand.
func (f *Follower) apply(ctx context.Context, pv *corev1.PersistentVolume, wanted wish, changed []string) error {
	if err := f.checkSendable(wanted); err != nil {
		return explain(cannotApply(changed, err))
	}
	mayBeOvertaken := f.modifier.MayLandFor(pv) > 0
	applied := translate.AppliedOf(pv).Without(changed...)
	applied.Sending = true
	if err := Store(ctx, f.cluster, pv, applied); err != nil {
		return err
	}

	applied, failure := f.send(ctx, pv, wanted, applied)
	left := wanted.changed(applied)
	if len(left) == len(changed) {
		return failure
	}
	if mayBeOvertaken {
		// The values are not stored, so they are sent once more when no older call can overwrite them.
		again := queue.Waitf("%s reached the driver, and is sent once more after --late-call-wait, since an older call may still take effect",
			listKeys(changed)).WithHint(call.LateHint)
		return queue.Retry(cmp.Or[error](failure, again)).After(cmp.Or(f.modifier.MayLandFor(pv), -1))
	}
	applied.Sending = failure != nil
	if err := storeResult(ctx, f.cluster, pv, applied); err != nil {
		return err
	}
	taken := slices.DeleteFunc(changed, func(name string) bool { return slices.Contains(left, name) })
	f.env.Report.Events.Normal(claimRef(pv), wellknown.ReasonParametersApplied, "Applied "+listKeys(taken)+" to volume "+pv.Name)
	return failure
}

func (f *Follower) checkSendable(wanted wish) error {
	if !f.env.Driver.Capabilities.Modify {
		return fmt.Errorf("driver %s lacks the capability MODIFY_VOLUME; remove the key from the class", f.env.Driver.Name)
	}
	return translate.CheckMutableSize(wanted.values)
}

// send returns what is known after its calls. If the driver refuses several changes together, each is tried
// alone, so that one bad value holds up no other and its Warning names the right key.
func (f *Follower) send(
	ctx context.Context, pv *corev1.PersistentVolume, wanted wish, applied translate.Applied,
) (translate.Applied, error) {
	changed := wanted.changed(applied)
	err := f.modifier.Send(ctx, pv, wanted.values)
	if err == nil {
		return applied.With(wanted.values), nil
	}
	if !isRefusal(err) || len(changed) == 1 {
		return applied, cannotApply(changed, err)
	}
	var refusal error
	for _, name := range changed {
		values := wanted.only(name, applied)
		switch err := f.modifier.Send(ctx, pv, values); {
		case err == nil:
			applied = applied.With(values)
		case isRefusal(err):
			refusal = cmp.Or(refusal, cannotApply([]string{name}, err))
		default:
			return applied, cannotApply([]string{name}, err)
		}
	}
	return applied, refusal
}

// isRefusal goes by the one code for which CSI promises that nothing has changed.
func isRefusal(err error) bool { return driver.CodeOf(err) == codes.InvalidArgument }

func cannotApply(names []string, cause error) error {
	failure := queue.Retryf("cannot apply %s: %w", listKeys(names), cause)
	switch {
	case isRefusal(cause):
		return failure.After(afterRefusal)
	case driver.CodeOf(cause) == codes.Aborted:
		return failure.WithHint("If this does not end, check the driver's log")
	}
	return failure
}

func listKeys(names []string) string {
	keys := make([]string, len(names))
	for i, name := range names {
		keys[i] = keyName(name)
	}
	return report.List(keys, namedKeys)
}

// Store writes what is known before a call, if that is news. It fails unless the PV is current. Pv becomes the result.
func Store(ctx context.Context, c *cluster.Cluster, pv *corev1.PersistentVolume, applied translate.Applied) error {
	return write(ctx, c, pv, applied, pv.ResourceVersion)
}

// storeResult is unconditional, because starting over would repeat the call.
func storeResult(ctx context.Context, c *cluster.Cluster, pv *corev1.PersistentVolume, applied translate.Applied) error {
	return write(ctx, c, pv, applied, "")
}

func write(ctx context.Context, c *cluster.Cluster, pv *corev1.PersistentVolume, applied translate.Applied, version string) error {
	text := applied.Annotation()
	if text == pv.Annotations[wellknown.AnnApplied] {
		return nil
	}
	annotations := map[string]*string{wellknown.AnnApplied: &text}
	if text == "" {
		annotations[wellknown.AnnApplied] = nil
	}
	patched, err := c.PatchVolume(ctx, pv, cluster.VolumePatch{Metadata: cluster.Metadata{ResourceVersion: version, Annotations: annotations}})
	if err != nil {
		return fmt.Errorf("cannot note on the PV which mutable parameters it has: %w", err)
	}
	*pv = *patched
	return nil
}
