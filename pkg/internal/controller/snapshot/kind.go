package snapshot

import (
	"context"
	"slices"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/util/retry"
	"k8s.io/utils/ptr"

	"github.com/csi-outrigger/outrigger/pkg/internal/cache"
	"github.com/csi-outrigger/outrigger/pkg/internal/call"
	"github.com/csi-outrigger/outrigger/pkg/internal/driver"
	"github.com/csi-outrigger/outrigger/pkg/internal/inuse"
	"github.com/csi-outrigger/outrigger/pkg/internal/mark"
	"github.com/csi-outrigger/outrigger/pkg/internal/report"
)

// kind is single snapshots or groups: all that the one state machine cannot do alike for both.
type kind struct {
	names  *names
	naming naming
	queue  string
	// stores has one entry for each API version, the preferred one first.
	stores []store
	// classes is nil for groups, which are too rare to pay for a watch.
	classes *cache.Cache[class, *class]
	// singles and groups are both kinds, since a group's members are single snapshots. Groups is nil if they are off.
	singles, groups *kind
	// unable is why the driver cannot take such a snapshot, if that is known. For groups the answer is left to the driver, as upstream does.
	unable error
	// canLookUp is false if a snapshot counts as ready without a call.
	canLookUp bool
	// backend is the kind's view of a term's driver.
	backend func(driver.Client) backend
}

// class has the fields that both kinds of class have.
type class = snapshotv1.VolumeSnapshotClass

// backend is what the steps ask of the driver.
type backend interface {
	Ready() error
	Create(ctx context.Context, c *content, r *request, secrets map[string]string) (snapshot, error)
	LookUp(ctx context.Context, target snapshot, secrets map[string]string) (snapshot, error)
	Delete(ctx context.Context, target snapshot, secrets map[string]string) error
	SnapshotsOf(ctx context.Context, volume string, secrets map[string]string) ([]string, error)
}

// store returns that of the version which the cluster serves.
func (k *kind) store() store {
	if i := slices.IndexFunc(k.stores, store.IsServed); i >= 0 {
		return k.stores[i]
	}
	return k.stores[0]
}

// storeResult writes the result of a call. It follows the content's changes, because starting over would repeat the call.
func (k *kind) storeResult(ctx context.Context, c *content, patch func() error) error {
	return retry.RetryOnConflict(retry.DefaultRetry, func() error {
		err := patch()
		if !apierrors.IsConflict(err) {
			return err
		}
		live, getErr := k.store().Live(ctx, c.Name)
		switch {
		case getErr != nil:
			return getErr
		case live == nil || live.UID != c.UID:
			return errGone
		}
		*c = *live
		return err
	})
}

// getClass asks the API server only for one that the cache lacks, since it may be newer than the cache.
func (k *kind) getClass(ctx context.Context, name string) (*class, error) {
	if cached := k.classes.Get(name); cached != nil {
		return cached, nil
	}
	return k.store().LiveClass(ctx, name)
}

// needsSource is the snapshotter's reason to keep a volume: a call for a snapshot of it is running or in doubt.
func (k *kind) needsSource(volume string) *inuse.Use {
	contents := k.store().ByIndex(ofVolume(volume))
	i := slices.IndexFunc(contents, (*content).isInDoubt)
	if i < 0 {
		return nil
	}
	return &inuse.Use{
		Because: "its snapshot " + contents[i].describe() + " may be unfinished",
		Until:   "that snapshot is finished or given up. " + wayOutOfDoubt(contents[i]),
		Ended:   func(context.Context) bool { return k.needsSource(volume) == nil },
	}
}

func wayOutOfDoubt(c *content) string {
	if c.isUnwanted() {
		return call.DismissHint(c.Name)
	}
	return "To end that, delete the " + c.names.kind
}

// hasGroup reports whether snapshot-controller can find the content of a group.
func (k *kind) hasGroup(handle string) bool {
	isConfirmed := func(group *content) bool { return group.stored.handle == handle }
	return k.groups != nil && slices.ContainsFunc(k.groups.store().ByIndex(ofSnapshot(handle)), isConfirmed)
}

// snapshotsOf names the snapshots of a volume, for which some drivers refuse to delete it.
func (k *kind) snapshotsOf(volume string) *inuse.Use {
	var names []string
	for _, c := range k.store().ByIndex(ofVolume(volume)) {
		switch {
		case c.trash().Stage == mark.Trashed:
			names = append(names, c.describe()+" in the trash")
		case c.target().handle != "":
			names = append(names, c.describe())
		}
	}
	if len(names) == 0 {
		return nil
	}
	return &inuse.Use{
		Because: "it has snapshots (" + report.List(names, 3) + ")", Until: "the last one is deleted",
		Ended: func(context.Context) bool { return k.snapshotsOf(volume) == nil },
	}
}

func failureOf(status *statusError) string {
	return ptr.Deref(ptr.Deref(status, statusError{}).Message, "")
}
