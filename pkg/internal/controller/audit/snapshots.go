package audit

import (
	"cmp"
	"context"
	"slices"

	"github.com/container-storage-interface/spec/lib/go/csi"
	groupv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumegroupsnapshot/v1"
	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	"google.golang.org/grpc/codes"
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
	named map[string]bool
	// taking has the volumes of the snapshots whose handles are not known yet.
	taking map[string]bool
	// expected has, by handle, the finding for each snapshot that must exist.
	expected map[string]findings.Finding
}

func (a *auditor) compareSnapshots(ctx context.Context, t *tally) error {
	known, err := a.readContents(ctx)
	if err != nil {
		return cannotRead("the snapshot contents", err)
	}
	err = a.driver.EachSnapshot(ctx, a.pageSize, func(snapshot *csi.Snapshot) bool {
		handle, source := snapshot.GetSnapshotId(), snapshot.GetSourceVolumeId()
		if handle == "" || !t.list(a.keys.of(handle)) {
			return false
		}
		delete(known.expected, handle)
		f := findings.Finding{Kind: findings.UnnamedSnapshot, Handle: handle, Bytes: snapshot.GetSizeBytes(), Source: source}
		switch {
		case known.named[handle] || !t.agree(&f):
		case known.taking[source] && !t.wasReported(f):
			t.section.Undecided++
		default:
			t.add(f)
		}
		return true
	})
	if err != nil {
		return err
	}
	var doubts []doubt
	for handle, f := range known.expected {
		if t.agree(&f) {
			doubts = append(doubts, doubt{f, func(ctx context.Context) (bool, error) { return a.isSnapshotGone(ctx, handle) }})
		}
	}
	t.confirm(ctx, doubts)
	return ctx.Err()
}

func (a *auditor) isSnapshotGone(ctx context.Context, handle string) (bool, error) {
	_, err := a.driver.FindSnapshot(ctx, handle, nil)
	if driver.CodeOf(err) == codes.NotFound {
		return true, nil
	}
	return false, err
}

// readContents reads the groups first, since their members get contents of their own later. A missing CRD has no objects.
func (a *auditor) readContents(ctx context.Context) (*contents, error) {
	c := &contents{scope: a.cluster.Scope, named: map[string]bool{}, taking: map[string]bool{}, expected: map[string]findings.Finding{}}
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
	if handle == "" {
		c.taking[ptr.Deref(source.VolumeHandle, "")] = true
		return
	}
	c.named[handle] = true
	_, isUnwanted := content.Annotations[wellknown.AnnSnapshotBeingDeleted]
	isLeaving := content.DeletionTimestamp != nil || isUnwanted && content.Spec.DeletionPolicy == snapshotv1.VolumeSnapshotContentDelete
	isElsewhere := c.scope.Node != "" && content.Labels[wellknown.LabelSnapshotNode] != c.scope.Node
	if !isLeaving && !isElsewhere {
		ref := content.Spec.VolumeSnapshotRef
		c.expected[handle] = findings.Finding{
			Kind: findings.MissingSnapshot, Handle: handle, Bytes: ptr.Deref(status.RestoreSize, 0),
			Object: content.Name, Claim: cache.Key(ref.Namespace, ref.Name),
		}
	}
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
			c.taking[volume] = true
		}
	}
}
