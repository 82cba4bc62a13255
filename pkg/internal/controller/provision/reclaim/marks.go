package reclaim

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/prometheus/client_golang/prometheus"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/util/retry"
	"k8s.io/klog/v2"

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/mark"
	"github.com/csi-outrigger/outrigger/pkg/internal/place"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
	"github.com/csi-outrigger/outrigger/pkg/internal/report"
	"github.com/csi-outrigger/outrigger/pkg/internal/sharing"
	"github.com/csi-outrigger/outrigger/pkg/internal/translate"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// marker writes what the rule for shared storage has decided.
type marker struct {
	cluster  *cluster.Cluster
	places   places
	announce announcer
	// locks are held from a decision to its write. Otherwise a mark could name a PV just after
	// Outrigger has let that go, which would pass for data that someone has kept.
	locks areaLocks
}

// judgeFunc returns what becomes of a PV as it is now.
type judgeFunc func(*corev1.PersistentVolume) sharing.Verdict

// planFunc returns the PVs whose marks may have to change, and their judge. It changes nothing, since it is called more than once.
type planFunc func() ([]*corev1.PersistentVolume, judgeFunc)

// review asks the rule about a PV, and writes any change.
func (m *marker) review(ctx context.Context, pv *corev1.PersistentVolume) error {
	return m.rewrite(ctx, m.places.describe(pv).Place, func() ([]*corev1.PersistentVolume, judgeFunc) {
		return []*corev1.PersistentVolume{pv}, func(pv *corev1.PersistentVolume) sharing.Verdict { return m.places.judge(pv) }
	})
}

// makeWayFor marks the PVs whose deletion would erase the volume of one that is about to be saved.
func (m *marker) makeWayFor(ctx context.Context, pv *corev1.PersistentVolume) error {
	newcomer := m.places.describe(pv)
	if len(m.cluster.LeavingAround(newcomer.Place.Handle, newcomer.Place.Path)) == 0 {
		return nil
	}
	return m.rewrite(ctx, newcomer.Place, func() ([]*corev1.PersistentVolume, judgeFunc) {
		return m.places.concernedBy(newcomer), func(pv *corev1.PersistentVolume) sharing.Verdict { return m.places.judge(pv, newcomer) }
	})
}

// handOver takes a PV that is about to go out of the marks of the others, and sets back those that waited for it alone.
// Where is its place, whatever its class vouches for.
func (m *marker) handOver(ctx context.Context, leaver sharing.Departure, where sharing.Place) error {
	others := func() []*corev1.PersistentVolume {
		all := cluster.Distinct(m.cluster.LeavingAround(where.Handle, where.Path), m.cluster.VolumesIn(where.Handle, where.Path))
		return slices.DeleteFunc(all, func(pv *corev1.PersistentVolume) bool { return pv.Name == leaver.Name || !mark.IsLeaving(pv) })
	}
	if len(others()) == 0 {
		return nil
	}
	return m.rewrite(ctx, where, func() ([]*corev1.PersistentVolume, judgeFunc) {
		leaver := leaver
		// A claim that has come since the deletion has marked the leaver, and may have relied on that for the others.
		if now := m.cluster.Volumes.Get(leaver.Name); now != nil && leaver.Deleted && mark.IsSuperseded(now) {
			leaver.Deleted, leaver.WaitsFor = false, mark.Of(now).SupersededBy
		}
		// The PVs of one path are read once, however many wait there.
		inPath := map[place.Path][]sharing.Volume{}
		return others(), func(pv *corev1.PersistentVolume) sharing.Verdict {
			v := m.places.leaver(pv)
			if v.Place.Path == "" || inPath[v.Place.Path] == nil {
				inPath[v.Place.Path] = m.places.in(v.Place)
			}
			return sharing.AfterDeparture(v, leaver, inPath[v.Place.Path])
		}
	})
}

// rewrite judges and writes each PV that plan returns for a change in a place. It locks that place and those of the PVs, which is
// where a judge looks. Marks elsewhere are written meanwhile: one at a time, they would take a request's time for each in the cluster.
func (m *marker) rewrite(ctx context.Context, where sharing.Place, plan planFunc) error {
	pvs, _ := plan()
	for {
		locked := m.areaAround(where, pvs)
		unlock, err := m.locks.lock(ctx, locked)
		if err != nil {
			return err
		}
		var judge judgeFunc
		pvs, judge = plan()
		if locked.includes(m.areaAround(where, pvs)) {
			err = m.writeEach(ctx, pvs, judge)
			unlock()
			return err
		}
		// A PV has joined the plan during the wait.
		unlock()
	}
}

func (m *marker) areaAround(where sharing.Place, pvs []*corev1.PersistentVolume) area {
	where.Driver = m.cluster.Scope.Driver
	all := []sharing.Place{where}
	for _, pv := range pvs {
		all = append(all, m.places.describe(pv).Place)
	}
	return areaOf(all...)
}

func (m *marker) writeEach(ctx context.Context, pvs []*corev1.PersistentVolume, judge judgeFunc) error {
	for _, seen := range pvs {
		err := retry.RetryOnConflict(retry.DefaultRetry, func() error {
			pv := m.cluster.Volumes.Get(seen.Name)
			if pv == nil || !m.cluster.Scope.Owns(pv) || isGoing(pv) {
				return nil
			}
			err := m.write(ctx, pv, judge(pv))
			if apierrors.IsConflict(err) {
				err = errors.Join(err, m.refresh(ctx, pv))
			}
			return err
		})
		if cluster.IgnoreNotFound(err) != nil {
			return err
		}
	}
	return nil
}

// refresh reads a PV into the cache, so that a claim need not wait for a watch that lags.
func (m *marker) refresh(ctx context.Context, pv *corev1.PersistentVolume) error {
	live, err := m.cluster.Client.CoreV1().PersistentVolumes().Get(ctx, pv.Name, metav1.GetOptions{})
	return cluster.ApplyResult(m.cluster.Volumes, live, err)
}

func (m *marker) write(ctx context.Context, pv *corev1.PersistentVolume, verdict sharing.Verdict) error {
	switch verdict.Step {
	case sharing.MarkInTrash:
		return m.keepInTrash(ctx, pv, verdict.WaitsFor)
	case sharing.Supersede:
		return m.supersede(ctx, pv, verdict.WaitsFor)
	case sharing.SetBack:
		return m.setBack(ctx, pv)
	default:
		return nil
	}
}

// keepInTrash starts a PV's delete-after period, unless that has begun.
func (m *marker) keepInTrash(ctx context.Context, pv *corev1.PersistentVolume, waitsFor []string) error {
	before := mark.Of(pv)
	deadline := before.Deadline
	if !before.HasDeadline {
		delay, _ := translate.DelayOf(pv, m.cluster.ClassOf(pv))
		deadline = deadlineAfter(delay.Value)
	}
	change := mark.InTrash(pv, deadline).SupersededBy(waitsFor)
	if class := m.cluster.ClassOf(pv); class != nil && pv.Annotations[wellknown.AnnSharing] == "" {
		change[wellknown.AnnSharing] = new(string(translate.SharingOf(pv, class, m.places.settings)))
	}
	// An administrator who has ended the wait has set the policy Delete, and that stays.
	policy := corev1.PersistentVolumeReclaimRetain
	if before.HasDeadline {
		policy = ""
	}
	if err := m.setPolicy(ctx, pv, policy, cluster.Metadata{Annotations: change}); err != nil {
		return err
	}
	if len(waitsFor) > 0 && len(before.SupersededBy) == 0 {
		m.announce.warnSharedInTrash(pv, waitsFor)
	}
	return nil
}

func (m *marker) supersede(ctx context.Context, pv *corev1.PersistentVolume, waitsFor []string) error {
	change := mark.Waited(pv).SupersededBy(waitsFor)
	if err := m.setPolicy(ctx, pv, corev1.PersistentVolumeReclaimRetain, cluster.Metadata{Annotations: change}); err != nil {
		return err
	}
	if !mark.IsSuperseded(pv) {
		m.announce.warnSuperseded(pv, waitsFor)
	}
	return nil
}

// setBack makes a PV due, unless the signs speak against that.
func (m *marker) setBack(ctx context.Context, pv *corev1.PersistentVolume) error {
	if sharer := m.places.possibleSharer(pv); sharer != "" {
		return m.retainShared(ctx, pv, sharer)
	}
	due := cluster.Metadata{Annotations: mark.Waited(pv)}
	if pv.DeletionTimestamp == nil {
		due.AddFinalizers = []string{wellknown.FinalizerProvisioner}
	}
	return m.setPolicy(ctx, pv, corev1.PersistentVolumeReclaimDelete, due)
}

// retainShared gives a PV the policy Retain for good.
func (m *marker) retainShared(ctx context.Context, pv *corev1.PersistentVolume, sharer string) error {
	if pv.DeletionTimestamp != nil {
		// The PV goes as soon as it is Retain.
		if err := m.announce.warnGivenUp(ctx, pv, sharer+" and may share its storage"); err != nil {
			return err
		}
	}
	kept := cluster.Metadata{Annotations: mark.Waited(pv).MaybeShared()}
	if err := m.setPolicy(ctx, pv, corev1.PersistentVolumeReclaimRetain, kept); err != nil {
		return err
	}
	m.announce.warnMaybeShared(ctx, pv, sharer)
	return nil
}

// setPolicy is conditional on the PV's version, so that a restore and the deadline cannot both win. An empty policy stays as it is.
func (m *marker) setPolicy(
	ctx context.Context, pv *corev1.PersistentVolume, policy corev1.PersistentVolumeReclaimPolicy, metadata cluster.Metadata,
) error {
	metadata.ResourceVersion = pv.ResourceVersion
	_, err := m.cluster.PatchVolume(ctx, pv, cluster.VolumePatch{Metadata: metadata, Spec: &cluster.VolumeSpec{Policy: policy}})
	return err
}

// lookAgain ends a step whose PV has just been written to, or has changed.
func lookAgain(err error) error {
	if err != nil {
		return cluster.IgnoreNotFound(err)
	}
	return queue.Racef("the PV has changed")
}

// SharedAdvice ends the Warning for a volume that may share its storage.
const SharedAdvice = "Deleting it could erase the other's data. To be rid of the PV alone, remove that object and leave its " +
	"policy as it is."

// announcer tells of the volumes that are kept instead of being deleted.
type announcer struct {
	reporter          *report.Reporter
	handleOf          func(*corev1.PersistentVolume) string
	retained, givenUp prometheus.Counter
}

func (a announcer) volume(pv *corev1.PersistentVolume) string {
	return fmt.Sprintf("Volume %s (handle %s)", pv.Name, report.Clean(a.handleOf(pv), 128))
}

func listPVs(names []string) string { return "PV " + report.List(names, 3) }

// supersededAdvice is a sentence without its full stop.
func supersededAdvice(pv *corev1.PersistentVolume) string {
	return removalAdvice(pv) + ". To keep it for good, remove its annotation " + wellknown.AnnRetained
}

func removalAdvice(pv *corev1.PersistentVolume) string {
	return "To be rid of the PV alone, which erases nothing, run `kubectl delete pv " + pv.Name + "`"
}

func (a announcer) warnSuperseded(pv *corev1.PersistentVolume, waitsFor []string) {
	a.reporter.Warning(report.Volume(pv), wellknown.ReasonVolumeRetained, fmt.Sprintf(
		"%s is kept with policy Retain, because deleting it would erase the data of %s too. It is deleted after the last volume "+
			"that needs its storage. %s.", a.volume(pv), listPVs(waitsFor), supersededAdvice(pv)))
}

func (a announcer) warnSharedInTrash(pv *corev1.PersistentVolume, waitsFor []string) {
	a.reporter.Warning(report.Volume(pv), wellknown.ReasonVolumeRetained, fmt.Sprintf(
		"%s shares its storage with %s, so the trash cannot keep its data apart from what is written there. It is not deleted "+
			"while another PV needs that storage, whatever its deadline.", a.volume(pv), listPVs(waitsFor)))
}

func (a announcer) warnMaybeShared(ctx context.Context, pv *corev1.PersistentVolume, sharer string) {
	a.warnRetained(ctx, pv, fmt.Sprintf("%s is kept with policy Retain, because %s and may share its storage. %s",
		a.volume(pv), sharer, SharedAdvice))
}

func (a announcer) warnRetained(ctx context.Context, pv *corev1.PersistentVolume, message string) {
	a.retained.Inc()
	a.reporter.Warning(report.Volume(pv), wellknown.ReasonVolumeRetained, message)
	klog.FromContext(ctx).Info("WARNING: retained a volume", "pv", pv.Name, "message", report.Clean(message, 1024))
}

// warnGivenUp is for a PV that is about to go without its volume. The Warning is then all that is left, so it is stored at once.
func (a announcer) warnGivenUp(ctx context.Context, pv *corev1.PersistentVolume, because string) error {
	message := fmt.Sprintf("%s stays in the backend without its PV, which was deleted, because %s. "+
		"Deleting the volume could erase the other's data.", a.volume(pv), because)
	what := report.GivenUp{Name: pv.Name, Handle: a.handleOf(pv), MayBeShared: true}
	err := a.reporter.WarnGivenUpNow(ctx, report.Volume(pv), wellknown.ReasonVolumeGivenUp, message, what)
	if err != nil && !report.Refused(err) {
		return fmt.Errorf("cannot announce that volume %s is given up: %w", pv.Name, err)
	}
	a.givenUp.Inc()
	return nil
}
