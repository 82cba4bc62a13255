package audit

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"

	"github.com/container-storage-interface/spec/lib/go/csi"
	groupv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumegroupsnapshot/v1"
	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/utils/ptr"

	"github.com/csi-outrigger/outrigger/pkg/internal/cache"
	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/driver"
	"github.com/csi-outrigger/outrigger/pkg/internal/findings"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// contents is the snapshots that the cluster names, as they were before a list began.
type contents struct {
	scope cluster.Scope
	// named has the members of groups.
	named map[string]bool
	// taking has the volumes of the snapshots whose handles are not known yet, in lower case.
	taking map[string]bool
	// expected has, by handle, those that contents of their own name.
	expected map[string]*expected
	// sources has the volumes that contents were taken of.
	sources map[string]bool
	// wanted has the names of the contents that are not being deleted.
	wanted map[string]bool
}

// snapshotPass is the half of a pass that is about snapshots.
type snapshotPass struct {
	*auditor
	tally    *tally
	contents *contents
	pvs      *named
	roll     *roll
	// lookAlikes wait for the end of the list, which may have a better match.
	lookAlikes []*csi.Snapshot
	foreign    int
}

func (a *auditor) compareSnapshots(ctx context.Context, t *tally) (err error) {
	p := &snapshotPass{auditor: a, tally: t, roll: newRoll(t, "snapshots", findings.MissingSnapshot, findings.UnnamedSnapshot)}
	if p.contents, err = a.readContents(ctx); err != nil {
		return cannotRead("the snapshot contents", err)
	}
	if p.pvs, err = a.readPVs(ctx); err != nil {
		return err
	}
	for _, e := range p.contents.expected {
		p.roll.add(e)
	}
	err = a.driver.EachSnapshot(ctx, a.pageSize, p.visit)
	isWhole := err == nil
	if !isWhole && !errors.Is(err, driver.ErrUnmarkedEnd) {
		return err
	}
	for _, snapshot := range p.lookAlikes {
		entry := findings.Finding{Handle: snapshot.GetSnapshotId(), Source: snapshot.GetSourceVolumeId()}
		if p.roll.pair(entry, p.roll.lookAlikes(entry.Handle)) == nil {
			p.findUnnamed(snapshot)
		}
	}
	if p.foreign > 0 {
		t.note("%d snapshots of volumes that this cluster does not know are left out, since the driver lists public ones too", p.foreign)
	}
	p.roll.judge(ctx, p.ask, isWhole)
	return ctx.Err()
}

// visit reports whether an entry is new to this list.
func (p *snapshotPass) visit(snapshot *csi.Snapshot) bool {
	handle := snapshot.GetSnapshotId()
	if handle == "" || !p.tally.list(p.keys.of(handle)) {
		return false
	}
	switch {
	case p.contents.expected[handle] != nil:
		p.contents.expected[handle].listedAs = handle
	case p.contents.named[handle]:
	case len(p.roll.lookAlikes(handle)) > 0:
		p.lookAlikes = append(p.lookAlikes, snapshot)
	default:
		p.findUnnamed(snapshot)
	}
	return true
}

func (p *snapshotPass) findUnnamed(snapshot *csi.Snapshot) {
	handle, source := snapshot.GetSnapshotId(), snapshot.GetSourceVolumeId()
	f := findings.Finding{Kind: findings.UnnamedSnapshot, Handle: handle, Bytes: snapshot.GetSizeBytes(), Source: source}
	// One that a content once named, or whose volume a PV did, is remembered for as long as it is listed.
	_, wasOwn := p.tally.last.sightings.Of(handle)
	f.HasOwnSource = wasOwn || p.contents.sources[source] || len(p.pvs.matching(source)) > 0
	if f.HasOwnSource {
		p.tally.next.sightings.Set(handle, findings.Sighting{})
	}
	isBeingTaken := p.contents.taking[strings.ToLower(source)]
	switch {
	case p.lists.HasPublicSnapshots && !f.HasOwnSource:
		p.foreign++
	case !p.tally.agree(&f):
	case isBeingTaken && !p.tally.wasReported(f):
		p.tally.section.Undecided++
	default:
		p.tally.add(f)
	}
}

func (p *snapshotPass) ask(ctx context.Context, handle string) (answer, error) {
	listed, err := p.driver.SnapshotsListedFor(ctx, handle)
	isIt := func(id string) bool { return strings.HasSuffix("/"+strings.ToLower(id), "/"+strings.ToLower(handle)) }
	switch {
	case err != nil, slices.ContainsFunc(listed, isIt):
		return answerOf(err), err
	case len(listed) > 0:
		return cannotTell, nil // one of them may be it, in another spelling
	case p.lists.FindsEverySnapshot:
		return notFound, nil
	}
	return noEntry, nil
}

// readContents reads the groups first, since their members get contents of their own later. A missing CRD has no objects.
func (a *auditor) readContents(ctx context.Context) (*contents, error) {
	c := &contents{
		scope: a.cluster.Scope, expected: map[string]*expected{},
		named: map[string]bool{}, taking: map[string]bool{}, sources: map[string]bool{}, wanted: map[string]bool{},
	}
	for _, version := range cluster.GroupSnapshotVersions() {
		groups := cluster.Custom{API: groupv1.GroupName + "/" + version, Resource: "volumegroupsnapshotcontents"}
		err := cluster.EachCustom(ctx, a.cluster, groups, c.addGroup)
		if err == nil {
			break
		}
		if !apierrors.IsNotFound(err) {
			return nil, err
		}
	}
	singles := cluster.Custom{API: snapshotv1.SchemeGroupVersion.String(), Resource: "volumesnapshotcontents"}
	return c, cluster.IgnoreNotFound(cluster.EachCustom(ctx, a.cluster, singles, c.addSingle))
}

func (c *contents) addSingle(content *snapshotv1.VolumeSnapshotContent) {
	if content.Spec.Driver != c.scope.Driver {
		return
	}
	source, status := content.Spec.Source, ptr.Deref(content.Status, snapshotv1.VolumeSnapshotContentStatus{})
	handle := ptr.Deref(cmp.Or(status.SnapshotHandle, source.SnapshotHandle), "")
	if source.VolumeHandle != nil {
		c.sources[*source.VolumeHandle] = true
	}
	_, isUnwanted := content.Annotations[wellknown.AnnSnapshotBeingDeleted]
	isLeaving := content.DeletionTimestamp != nil || isUnwanted && content.Spec.DeletionPolicy == snapshotv1.VolumeSnapshotContentDelete
	c.wanted[content.Name] = !isLeaving
	if handle == "" {
		c.taking[strings.ToLower(ptr.Deref(source.VolumeHandle, ""))] = true
		return
	}
	isElsewhere := c.scope.Node != "" && content.Labels[wellknown.LabelSnapshotNode] != c.scope.Node
	if other := c.expected[handle]; other != nil && !other.mayBeGone {
		return
	}
	ref := content.Spec.VolumeSnapshotRef
	c.expected[handle] = &expected{state: findings.Detached, mayBeGone: isLeaving || isElsewhere, Finding: findings.Finding{
		Kind: findings.Unlisted, Handle: handle, Bytes: ptr.Deref(status.RestoreSize, 0),
		Object: content.Name, Claim: cache.Key(ref.Namespace, ref.Name),
	}}
}

func (c *contents) addGroup(content *groupv1.VolumeGroupSnapshotContent) {
	if content.Spec.Driver != c.scope.Driver {
		return
	}
	source := content.Spec.Source
	handles := slices.Clone(ptr.Deref(source.GroupSnapshotHandles, groupv1.GroupSnapshotHandles{}).VolumeSnapshotHandles)
	for _, member := range ptr.Deref(content.Status, groupv1.VolumeGroupSnapshotContentStatus{}).VolumeSnapshotInfoList {
		handles = append(handles, member.SnapshotHandle)
	}
	for _, handle := range handles {
		c.named[handle] = true
	}
	if len(handles) == 0 {
		for _, volume := range source.VolumeHandles {
			c.taking[strings.ToLower(volume)] = true
		}
	}
}
