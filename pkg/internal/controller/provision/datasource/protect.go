package datasource

import (
	"context"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/util/retry"
	"k8s.io/klog/v2"

	"github.com/csi-outrigger/outrigger/pkg/internal/cache"
	"github.com/csi-outrigger/outrigger/pkg/internal/call"
	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/driver"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
	"github.com/csi-outrigger/outrigger/pkg/internal/report"
	"github.com/csi-outrigger/outrigger/pkg/internal/role"
	"github.com/csi-outrigger/outrigger/pkg/internal/syncx"
	"github.com/csi-outrigger/outrigger/pkg/internal/translate"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// Records is what the Protector needs to know of the volumes that are being created.
type Records interface {
	// CopyOf returns the volume of an open record that holds a data source, or "".
	CopyOf(source translate.Source) (volume string)
	// ConfirmNoCopy reports whether there is none, and holds for the stored journal too.
	ConfirmNoCopy(ctx context.Context, source translate.Source) (none bool, err error)
}

// Protector keeps upstream's finalizer on a data source while a claim or an open record needs it, for one term.
type Protector struct {
	Queue   *queue.Queue[translate.Source]
	cluster *cluster.Cluster
	driver  *driver.Driver
	records Records
	events  *report.Events
	locks   syncx.Locks
	backoff queue.Backoff
}

// NewProtector returns a Protector whose queue has not started.
func NewProtector(env *role.Env, records Records, workers int) *Protector {
	p := &Protector{cluster: env.Cluster, driver: env.Driver, records: records, events: env.Report.Events, backoff: env.Tuning.Backoff}
	p.Queue = role.NewQueue(env, queue.Config[translate.Source]{
		Name: "outrigger-sources", Workers: workers, Reconcile: p.release, OnError: logFailure,
	})
	return p
}

func logFailure(ctx context.Context, source translate.Source, err error, _ time.Duration) {
	if queue.IsFailure(err) {
		klog.FromContext(ctx).Error(err, "Cannot release a data source", "kind", source.Kind, "object", klog.KRef(source.Namespace, source.Name))
	}
}

// Key is the same for all mentions of one source.
func Key(source translate.Source) string {
	return cluster.OfSource(source.Kind, source.Namespace, source.Name)
}

// Protect adds the finalizer, before any call that reads the source.
func (p *Protector) Protect(ctx context.Context, source translate.Source) error {
	unlock, err := p.locks.Lock(ctx, Key(source))
	if err != nil {
		return err
	}
	defer unlock()
	// If the claim has left meanwhile, nothing else would release the source. A write that fails may have been carried out.
	defer p.Recheck(source)
	if err := p.setFinalizer(ctx, source, true); err != nil {
		return fmt.Errorf("cannot protect %s from deletion: %w", describe(source), err)
	}
	return nil
}

// Recheck releases a source in the background, unless it is still needed.
func (p *Protector) Recheck(source translate.Source) {
	source.Handle = ""
	p.Queue.Add(source)
}

// RecheckClaim is Recheck for a claim that may be protected.
func (p *Protector) RecheckClaim(claim *corev1.PersistentVolumeClaim) {
	if slices.Contains(claim.Finalizers, wellknown.FinalizerCloneSource) {
		p.Recheck(translate.Source{Kind: translate.KindClaim, Namespace: claim.Namespace, Name: claim.Name})
	}
}

func (p *Protector) release(ctx context.Context, source translate.Source) error {
	if !p.isResponsibleFor(source) {
		return nil
	}
	unlock, err := p.locks.Lock(ctx, Key(source))
	if err != nil {
		return err
	}
	defer unlock()
	if claim := p.awaitedBy(source); claim != "" {
		p.explainHold(source, "claim "+claim+" is being cloned from it. It goes once that claim is bound or deleted.")
		return nil // the claim's leaving comes back here
	}
	if volume := p.records.CopyOf(source); volume != "" {
		const unfinished = ", a clone of it, may be unfinished. It goes as soon as that clone is finished or given up. "
		p.explainHold(source, volume+unfinished+call.DismissHint(volume))
		return p.releaseIfEmpty(ctx, source) // and so does the record's close
	}
	// A record whose close a crash undid would be replayed without its source.
	none, err := p.records.ConfirmNoCopy(ctx, source)
	if err != nil {
		return queue.Race(err)
	}
	switch {
	case p.awaitedBy(source) != "":
		return nil
	case !none:
		return p.releaseIfEmpty(ctx, source)
	}
	return cluster.IgnoreNotFound(p.setFinalizer(ctx, source, false))
}

// releaseIfEmpty lets a deleted VolumeSnapshot go whose content is gone, although a record names it. That record may have
// come back with a restored journal. It would hold the object until it is given up, and there is nothing left to protect.
func (p *Protector) releaseIfEmpty(ctx context.Context, source translate.Source) error {
	if source.Kind != translate.KindSnapshot {
		return nil
	}
	snapshot, err := p.cluster.Snapshot(ctx, source.Namespace, source.Name)
	if err != nil || snapshot.DeletionTimestamp == nil || snapshot.Status.Content == "" {
		return ignoreForbidden(cluster.IgnoreNotFound(err))
	}
	_, err = p.cluster.SnapshotContent(ctx, snapshot.Status.Content)
	if err == nil {
		return queue.Retryf("the snapshot still has its content").ShowAs(queue.Deferred)
	}
	if apierrors.IsNotFound(err) {
		return cluster.IgnoreNotFound(p.setFinalizer(ctx, source, false))
	}
	return ignoreForbidden(err)
}

// isResponsibleFor reports whether this process decides when a source is released. Under
// --node-deployment a claim's own node does, because its journal has the clones' records.
func (p *Protector) isResponsibleFor(source translate.Source) bool {
	if source.Kind != translate.KindClaim {
		return p.driver.Capabilities.Snapshot
	}
	claim := p.cluster.Claims.Get(cache.Key(source.Namespace, source.Name))
	if claim == nil || !slices.Contains(claim.Finalizers, wellknown.FinalizerCloneSource) {
		return false
	}
	hasVolumeHere := p.cluster.Volumes.Get(claim.Spec.VolumeName) != nil
	return hasVolumeHere || p.cluster.Scope.Node == "" && p.cluster.Scope.Requested(claim)
}

// awaitedBy returns a claim that waits for a copy of a source, or "".
func (p *Protector) awaitedBy(source translate.Source) string {
	for _, claim := range p.cluster.Claims.ByIndex(Key(source)) {
		if p.cluster.NeedsVolume(claim) {
			return cache.Key(claim.Namespace, claim.Name)
		}
	}
	return ""
}

// explainHold is for a claim that has been deleted. A VolumeSnapshot is told by the snapshotter and by snapshot-controller.
func (p *Protector) explainHold(source translate.Source, because string) {
	claim := p.cluster.Claims.Get(cache.Key(source.Namespace, source.Name))
	if source.Kind == translate.KindClaim && claim != nil && claim.DeletionTimestamp != nil {
		p.events.Normal(report.ClaimOf(claim), wellknown.ReasonSourceHeld, "The claim is kept because "+because)
	}
}

// Sweep finds the snapshots that a crash left protected, now and once a period. They are not watched, so it lists them.
func (p *Protector) Sweep(ctx context.Context, period time.Duration) {
	if !p.driver.Capabilities.Snapshot || period == 0 {
		return
	}
	recheck := func(snapshot *cluster.Snapshot) {
		if slices.Contains(snapshot.Finalizers, wellknown.FinalizerSnapshotSource) {
			p.Recheck(translate.Source{Kind: translate.KindSnapshot, Namespace: snapshot.Namespace, Name: snapshot.Name})
		}
	}
	// Nothing else would release such a snapshot, so a sweep that fails does not wait for the next.
	sweep := func() {
		for failures := 1; ; failures++ {
			err := p.cluster.EachSnapshot(ctx, recheck)
			if err == nil {
				return
			}
			klog.FromContext(ctx).V(2).Info("Cannot sweep the snapshots", "reason", err.Error())
			if apierrors.IsNotFound(err) || apierrors.IsForbidden(err) || !syncx.Sleep(ctx, min(p.backoff.Delay(failures), period)) {
				return
			}
		}
	}
	sweep()
	syncx.Every(ctx, period, sweep)
}

// setFinalizer adds or removes a source's finalizer. Upstream's RBAC allows only whole updates.
func (p *Protector) setFinalizer(ctx context.Context, source translate.Source, present bool) error {
	set := p.setOnClaim
	if source.Kind == translate.KindSnapshot {
		set = p.setOnSnapshot
	}
	return retry.RetryOnConflict(retry.DefaultRetry, func() error { return set(ctx, source, present) })
}

func (p *Protector) setOnClaim(ctx context.Context, source translate.Source, present bool) error {
	client := p.cluster.Client.CoreV1().PersistentVolumeClaims(source.Namespace)
	claim, err := client.Get(ctx, source.Name, metav1.GetOptions{})
	if err != nil {
		return err
	}
	if changed := toggle(&claim.Finalizers, wellknown.FinalizerCloneSource, present); !changed {
		return nil
	}
	updated, err := client.Update(ctx, claim, metav1.UpdateOptions{})
	return cluster.ApplyResult(p.cluster.Claims, updated, err)
}

func (p *Protector) setOnSnapshot(ctx context.Context, source translate.Source, present bool) error {
	snapshot, err := p.cluster.Snapshot(ctx, source.Namespace, source.Name)
	if err != nil {
		return ignoreForbidden(err)
	}
	if changed := toggle(&snapshot.Finalizers, wellknown.FinalizerSnapshotSource, present); !changed {
		return nil
	}
	if !present {
		if owns, err := p.ownsSnapshot(ctx, snapshot); !owns {
			return ignoreForbidden(err)
		}
	}
	return ignoreForbidden(p.cluster.SaveSnapshotFinalizers(ctx, snapshot))
}

// ignoreForbidden is for the many drivers that grant no update on snapshots. As with upstream, restores then go unprotected.
func ignoreForbidden(err error) error {
	if apierrors.IsForbidden(err) {
		return nil
	}
	return err
}

// ownsSnapshot is false for a snapshot that is known to be another driver's, whose provisioner may be protecting it.
func (p *Protector) ownsSnapshot(ctx context.Context, snapshot *cluster.Snapshot) (bool, error) {
	if snapshot.Status.Content == "" {
		return true, nil
	}
	content, err := p.cluster.SnapshotContent(ctx, snapshot.Status.Content)
	if apierrors.IsNotFound(err) {
		return true, nil
	}
	return err == nil && content.Spec.Driver == p.driver.Name, err
}

// toggle makes name present in or absent from list, and reports whether that changed it.
func toggle(list *[]string, name string, present bool) bool {
	switch {
	case slices.Contains(*list, name) == present:
		return false
	case present:
		*list = append(*list, name)
	default:
		*list = slices.DeleteFunc(*list, func(s string) bool { return s == name })
	}
	return true
}
