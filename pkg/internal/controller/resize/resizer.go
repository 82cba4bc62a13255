// Package resize is the resizer. It grows volumes (expand.go), changes their attributes class (modify.go), and runs mutable/.
// It needs no journal: the claim's status says how far it has come, in the states that the kubelet and upstream read.
// Each try marks the claim, calls the driver, writes the PV and then finishes the claim, so that a crash repeats the call.
//
// Both queues are keyed by the PV's name and woken by the same change, because some drivers merge the two calls.
package resize

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/utils/ptr"

	"github.com/csi-outrigger/outrigger/pkg/internal/call"
	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/resize/mutable"
	"github.com/csi-outrigger/outrigger/pkg/internal/driver"
	"github.com/csi-outrigger/outrigger/pkg/internal/inuse"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
	"github.com/csi-outrigger/outrigger/pkg/internal/report"
	"github.com/csi-outrigger/outrigger/pkg/internal/role"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// resizeDriver is what the steps ask of the driver.
type resizeDriver interface {
	Ready() error
	OnChange(f func()) (cancel func())
	ExpandsOnNode(ctx context.Context) (bool, error)
	Expand(ctx context.Context, request *csi.ControllerExpandVolumeRequest, migrated bool) (*csi.ControllerExpandVolumeResponse, error)
	Modify(ctx context.Context, request *csi.ControllerModifyVolumeRequest) error
}

// parts is what the resizer, its expander and its modifier share.
type parts struct {
	env    *role.Env
	driver resizeDriver
	claims *claims
	calls  *calls
}

// resizer turns changes into work for the expander and the modifier, for one term.
type resizer struct {
	parts
	reporter *report.Reporter
	offline  *offline
	expander *expander
	follower *mutable.Follower
	// stopInheriting may be called many times.
	stopInheriting func()

	expanding, modifying *queue.Queue[string]
}

// operation is one of the two kinds of work. Subject starts the keys of its reports, and failed and waiting are the reasons of its events.
type operation struct{ subject, failed, waiting string }

func expansion() operation {
	return operation{"expansion/", wellknown.ReasonVolumeResizeFailed, wellknown.ReasonResizing}
}

func classChange() operation {
	return operation{"change/", wellknown.ReasonVolumeModifyFailed, wellknown.ReasonVolumeModify}
}

func planOf(op driver.Op, pv *corev1.PersistentVolume, secret *corev1.SecretReference) call.Plan {
	return call.Plan{Op: op, Tenant: cluster.NamespaceOf(pv), Class: cluster.ClassNameOf(pv), Subject: pv.Name, Secret: secret}
}

func newResizer(env *role.Env, o *options, cached *claimCache, d resizeDriver) *resizer {
	late := call.NewLate(env.LateCallWait)
	shared := parts{env: env, driver: d, claims: &claims{cluster: env.Cluster, cache: cached}, calls: &calls{late: late}}
	r := &resizer{parts: shared, offline: &offline{env: env, awaitsDetach: o.awaitDetach && env.Driver.Capabilities.ExpandOffline}}
	r.stopInheriting = r.calls.inherit(r.claims)
	r.reporter = report.New(env.Report, func(pv *corev1.PersistentVolume) bool { return r.claims.of(pv) != nil || r.follower.HasWork(pv) })
	r.expander = &expander{parts: shared, offline: r.offline}
	modifier := &modifier{parts: shared, extraMetadata: o.extraMetadata}
	r.follower = mutable.NewFollower(env, r.reporter, modifier)
	r.expanding = r.newQueue(env.Driver.Name+"-pvc", expansion(), r.expander.reconcile)
	r.modifying = r.newQueue("outrigger-modify", classChange(), modifier.reconcile)
	return r
}

func (r *resizer) newQueue(
	name string, op operation, reconcile func(context.Context, *corev1.PersistentVolume) error,
) *queue.Queue[string] {
	return role.NewQueue(r.env, queue.Config[string]{
		Name: name, RetryOn: r.driver.OnChange,
		Reconcile: func(ctx context.Context, volume string) error {
			r.stopInheriting()
			pv := r.env.Cluster.Volumes.Get(volume)
			// A try can leave a note after its claim has left the cache. That change has queued the volume again.
			if r.claims.of(pv) == nil {
				r.claims.notes.Delete(volume)
			}
			if pv != nil {
				if err := reconcile(ctx, pv); err != nil {
					return err
				}
			}
			r.reporter.Resolve(op.subject + volume)
			r.reporter.Recheck(volume)
			return nil
		},
		OnError: func(ctx context.Context, volume string, err error, retry time.Duration) {
			if pv := r.env.Cluster.Volumes.Get(volume); pv != nil {
				r.reporter.Report(ctx, r.claims.subjectOf(op, pv), err, retry)
			}
		},
		Group: func(volume string) string { return cluster.NamespaceOf(r.env.Cluster.Volumes.Get(volume)) },
		Class: func(volume string) string { return cluster.ClassNameOf(r.env.Cluster.Volumes.Get(volume)) },
	})
}

func (r *resizer) run(term *role.Term) {
	defer r.stopInheriting()
	defer r.env.InUse.Add(inuse.LocalReason(r.calls.use))()
	defer r.env.InUse.BeforePublish.Add(inuse.LocalReason(r.offline.expansionGoesFirst))()
	term.Run(role.Plan{
		Handlers:   r.handlers,
		CatchUp:    []role.CatchUpper{r.claims.cache, r.env.Cluster.Volumes},
		EnqueueAll: r.enqueueAll,
		Resync:     r.env.Tuning.Resync,
		Queues:     []role.Queue{r.expanding, r.modifying, r.follower.Queue, r.reporter},
		Loops:      []func(context.Context){r.expander.logIfOff, r.follower.Watch},
	})
}

// waiting lists the claims that need the driver.
func (c *claims) waiting() (subjects []report.Subject) {
	for claim := range c.cache.All() {
		pv := c.cluster.Volumes.Get(claim.Spec.VolumeName)
		if c.of(pv) != nil && isSmaller(servedSize(pv), requestOf(claim)) {
			subjects = append(subjects, c.subjectOf(expansion(), pv))
		}
		if c.of(pv) != nil && mustChange(claim) {
			subjects = append(subjects, c.subjectOf(classChange(), pv))
		}
	}
	return subjects
}

func (c *claims) subjectOf(op operation, pv *corev1.PersistentVolume) report.Subject {
	object := report.Volume(pv)
	if claim := c.of(pv); claim != nil {
		object = report.ClaimOf(claim)
	}
	objects := []corev1.ObjectReference{object}
	return report.Subject{Key: op.subject + pv.Name, Objects: objects, Volume: pv.Name, Failed: op.failed, Waiting: op.waiting}
}

// handlers turns changes into work. Only a user's or the kubelet's change resets a backoff; our own writes do not.
func (r *resizer) handlers() (cancels []func()) {
	return append(r.follower.Handlers(),
		r.claims.cache.OnChange(r.claimChanged),
		r.env.Cluster.Volumes.OnChange(r.volumeChanged),
		r.env.Cluster.Attachments.OnChange(r.attachmentChanged),
	)
}

func (r *resizer) enqueueAll() {
	for claim := range r.claims.cache.All() {
		r.claimChanged(claim, claim)
	}
	for pv := range r.env.Cluster.Volumes.All() {
		if hasOldCapacity(pv) {
			r.expanding.Add(pv.Name)
		}
	}
}

// sizeInputs is what others write and an expansion depends on.
type sizeInputs struct {
	grows             bool
	request, capacity int64
	nodeRefused       bool
	resizer           string
}

func sizeInputsOf(claim *corev1.PersistentVolumeClaim) sizeInputs {
	if !mustGrow(claim) {
		return sizeInputs{}
	}
	request := requestOf(claim)
	return sizeInputs{
		grows: true, request: request.Value(), capacity: claim.Status.Capacity.Storage().Value(),
		resizer:     claim.Annotations[wellknown.AnnStorageResizer],
		nodeRefused: stateOf(claim) == corev1.PersistentVolumeClaimNodeResizeInfeasible,
	}
}

func (r *resizer) claimChanged(old, now *corev1.PersistentVolumeClaim) {
	claim := cmp.Or(now, old)
	volume := claim.Spec.VolumeName
	if now == nil {
		r.claims.notes.Delete(volume)
	}
	switch {
	case sizeInputsOf(old) != sizeInputsOf(now):
		r.expanding.Wake(volume)
	case mustGrow(now), hasOutlivedError(now):
		r.expanding.Add(volume)
	}
	switch needed, needs := mustChange(old), mustChange(now); {
	case needed != needs, needs && wantedClass(old) != wantedClass(now):
		r.modifying.Wake(volume)
	case needs:
		r.modifying.Add(volume)
	}
	if targetOf(old) != targetOf(now) {
		r.follower.Wake(volume) // other keys are overridden now
	}
}

func (r *resizer) volumeChanged(old, now *corev1.PersistentVolume) {
	if now == nil {
		r.offline.waits.Delete(r.env.Cluster.Scope.Handle(old))
		return
	}
	callsDiffer := old != nil && !callsAlike(old, now)
	if callsDiffer {
		r.follower.Wake(now.Name)
	}
	switch claim := r.claims.of(now); {
	case claim != nil && callsDiffer:
		r.expanding.Wake(now.Name)
		r.modifying.Wake(now.Name)
	case claim != nil:
		r.claimChanged(claim, claim) // the two caches can lag behind each other
	case hasOldCapacity(now):
		r.expanding.Add(now.Name)
	}
}

// callsAlike compares the parts of a PV that reach the driver and can be edited.
func callsAlike(a, b *corev1.PersistentVolume) bool {
	sameSecrets := a.Spec.CSI == nil || equality.Semantic.DeepEqual(a.Spec.CSI, b.Spec.CSI) && ptr.Equal(modifySecret(a), modifySecret(b))
	return sameSecrets && slices.Equal(a.Spec.AccessModes, b.Spec.AccessModes) && slices.Equal(a.Spec.MountOptions, b.Spec.MountOptions)
}

func (r *resizer) attachmentChanged(old, now *storagev1.VolumeAttachment) {
	if detached := now == nil || old != nil && len(now.Finalizers) < len(old.Finalizers); detached {
		r.expanding.Signal(inuse.Topic(r.env.Cluster.AttachmentHandle(old)))
	}
}
