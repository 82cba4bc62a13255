// Package audit is the auditor. It compares what the driver lists with what the cluster names, and only reports:
// a backend may serve other clusters.
//
// A pass reads the cluster and then lists the backend (volumes.go, snapshots.go). Work that goes on meanwhile looks
// like a difference once, and is explained by the next pass's reading. So only what two passes agree on counts (tally.go).
// What a list lacks is missing only with proof (roll.go).
package audit

import (
	"context"
	"time"

	"k8s.io/klog/v2"

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/driver"
	"github.com/csi-outrigger/outrigger/pkg/internal/findings"
	"github.com/csi-outrigger/outrigger/pkg/internal/journal"
	"github.com/csi-outrigger/outrigger/pkg/internal/place"
	"github.com/csi-outrigger/outrigger/pkg/internal/report"
	"github.com/csi-outrigger/outrigger/pkg/internal/role"
	"github.com/csi-outrigger/outrigger/pkg/internal/syncx"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// secondLook is how soon a pass that has seen something new, or has failed, is followed by another.
const secondLook = time.Minute

// auditor works for one term.
type auditor struct {
	options
	cluster *cluster.Cluster
	driver  driver.Client
	events  *report.Events
	store   store
	metrics *metrics
	keys    keys
	lists   place.Lists
	// creating and publishing are the provisioner's journal and the attacher's.
	creating, publishing *journal.Reader

	// report lacks the extras.
	report             findings.Report
	extras             extras
	volumes, snapshots memory
	// warned is when each missing volume's PV last got a Warning.
	warned map[string]time.Time
}

func newAuditor(env *role.Env, term *role.Term, o options, m *metrics) *auditor {
	readerOf := func(owner string, name func(driver, node string) string) *journal.Reader {
		return journal.NewReader(env.JournalOf(owner, readJournal(name)), env.GiveUpAfter)
	}
	scope := env.Cluster.Scope
	return &auditor{
		options: o, cluster: env.Cluster, driver: term.Driver, events: env.Report.Events, metrics: m, keys: newKeys(env.Driver.Name),
		lists:      place.ListsOf(env.Driver.Name),
		store:      store{env.Cluster.Client.CoreV1().ConfigMaps(env.Namespace), wellknown.AuditName(scope.Driver, scope.Node)},
		creating:   readerOf(wellknown.RoleProvisioner, wellknown.JournalName),
		publishing: readerOf(wellknown.RoleAttacher, wellknown.AttacherJournalName),
	}
}

func (a *auditor) run(ctx context.Context) {
	var pause time.Duration
	if isCurrent := a.resume(ctx); isCurrent {
		// A restart is no reason to list the backend.
		pause = min(a.interval, time.Until(a.report.Tried.Add(a.interval)))
	}
	for isSecondLook := false; a.rest(ctx, pause); {
		lookAgain := false
		syncx.Try(ctx, func() { lookAgain = a.pass(ctx) })
		// A busy cluster has something new in every pass, so there are at most two in an interval.
		isSecondLook = lookAgain && !isSecondLook
		pause = a.interval
		if isSecondLook {
			pause = min(a.interval, secondLook)
		}
	}
}

// rest waits for the next pass, and reports false if the term ends first. Meanwhile it keeps Warnings from expiring unseen.
func (a *auditor) rest(ctx context.Context, pause time.Duration) bool {
	readsWarnings := a.cannotListLeakedVolumes() || a.cannotListLeakedSnapshots()
	for ; readsWarnings && pause > readWarningsEvery; pause -= readWarningsEvery {
		if !syncx.Sleep(ctx, readWarningsEvery) {
			return false
		}
		syncx.Try(ctx, func() {
			a.findLeftovers(ctx)
			a.publish(ctx)
		})
	}
	return syncx.Sleep(ctx, pause)
}

// resume takes the stored report for the last pass. It reports false for one of an older release, which lacks proof.
func (a *auditor) resume(ctx context.Context) (isCurrent bool) {
	stored := a.lastReport(ctx)
	stored.Driver, stored.Node = a.cluster.Scope.Driver, a.cluster.Scope.Node
	isCurrent = true
	for _, s := range []*findings.Section{&stored.Volumes, &stored.Snapshots} {
		lacksSightings := s.Sightings == nil && !s.Compared.IsZero()
		if withdrawUnproved(s) || lacksSightings {
			isCurrent = false
		}
	}
	a.metrics.show(stored)
	a.extras = takeExtras(&stored)
	a.report = stored
	a.volumes, a.snapshots = recall(a.keys, stored.Volumes), recall(a.keys, stored.Snapshots)
	return isCurrent
}

// lastReport waits until the ConfigMap can be read: the next pass would overwrite what only that remembers.
func (a *auditor) lastReport(ctx context.Context) findings.Report {
	cm, err := a.store.get(ctx)
	for pause := time.Second; err != nil; pause = min(2*pause, secondLook) {
		if ctx.Err() == nil {
			a.metrics.failing.Set(1)
			klog.FromContext(ctx).Error(nil, "The audit waits for its last report", "reason", report.Sentence(err))
		}
		if !syncx.Sleep(ctx, min(pause, a.interval)) {
			return findings.Report{}
		}
		cm, err = a.store.get(ctx)
	}
	if cm.ResourceVersion == "" {
		return findings.Report{}
	}
	stored, err := findings.Read(cm)
	if err != nil {
		klog.FromContext(ctx).Info("The audit starts without its last report", "reason", err.Error())
	}
	return stored
}

// pass reports whether another is worth making soon.
func (a *auditor) pass(ctx context.Context) (lookAgain bool) {
	able := a.driver.Capabilities
	if able.List {
		lookAgain = a.compare(ctx, &a.report.Volumes, &a.volumes, a.compareVolumes)
	} else {
		a.report.Volumes = findings.Section{Unsupported: "The driver cannot list its volumes: it lacks the capability LIST_VOLUMES."}
	}
	switch {
	case able.ListSnapshots:
		lookAgain = a.compare(ctx, &a.report.Snapshots, &a.snapshots, a.compareSnapshots) || lookAgain
	case able.Snapshot:
		a.report.Snapshots = findings.Section{Unsupported: "The driver cannot list its snapshots: it lacks the capability LIST_SNAPSHOTS."}
	default:
		a.report.Snapshots = findings.Section{}
	}
	a.findLeftovers(ctx)
	unhealthy, err := a.findUnhealthy(ctx)
	a.extras.update(findings.UnhealthyVolume, unhealthy, err)
	if ctx.Err() != nil {
		return false
	}

	a.report.Tried = time.Now().UTC()
	a.warnOfMissing()
	return !a.publish(ctx) || lookAgain
}

// publish shows the report in the metrics, and reports whether it could be stored.
func (a *auditor) publish(ctx context.Context) bool {
	whole := a.extras.addedTo(a.report)
	a.metrics.show(whole)
	if err := a.store.save(ctx, whole); err != nil && ctx.Err() == nil {
		a.metrics.failing.Set(1)
		klog.FromContext(ctx).Error(err, "Cannot store the audit's report")
		return false
	}
	return true
}

// compare makes one half of a pass, and updates its section and its memory.
func (a *auditor) compare(ctx context.Context, section *findings.Section, last *memory, fill func(context.Context, *tally) error) bool {
	ignored, err := a.store.ignoreList(ctx)
	t := newTally(a.keys, *last, ignored)
	if err == nil {
		err = fill(ctx, t)
	}
	if err != nil {
		section.Unsupported, section.Failure = "", report.Sentence(err)
		if ctx.Err() == nil {
			klog.FromContext(ctx).Error(nil, "A pass of the audit has concluded nothing", "reason", section.Failure)
		}
		return true
	}
	// What a stored report had no room for would vanish from the totals for one pass.
	if isShort := last.isPartial && t.hasNew; !isShort {
		*section = t.finish()
	}
	section.Sightings = t.next.sightings
	sortAndFit(section)
	*last = t.next
	return t.hasNew
}
