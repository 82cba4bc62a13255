package datasource

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
	"github.com/csi-outrigger/outrigger/pkg/internal/topology"
	"github.com/csi-outrigger/outrigger/pkg/internal/translate"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// This file finds where a data source is. It goes only by PVs and contents, which no tenant can write.

// Resolved is a source that a claim may be filled from, with what its objects say of where it is.
type Resolved struct {
	translate.Source
	// Content is the name of a snapshot's.
	Content string

	// ofPV is the place of a claim.
	ofPV topology.Place
	// recorded is a content's wellknown.AnnTopology, volume the handle of its source, and node the one whose sidecar serves it.
	recorded, volume, node string
	isImport               bool
}

// IsRecorded reports whether the source's place is given by its content's wellknown.AnnTopology.
func (r Resolved) IsRecorded() bool { return r.recorded != "" }

func contents() cluster.Custom {
	return cluster.Custom{API: snapshotv1.SchemeGroupVersion.String(), Resource: "volumesnapshotcontents"}
}

func handleOf(content *snapshotv1.VolumeSnapshotContent) string {
	return ptr.Deref(ptr.Deref(content.Status, snapshotv1.VolumeSnapshotContentStatus{}).SnapshotHandle, "")
}

func resolvedFrom(source translate.Source, content *snapshotv1.VolumeSnapshotContent) Resolved {
	source.Handle = handleOf(content)
	return Resolved{
		Source: source, Content: content.Name, isImport: content.Spec.Source.VolumeHandle == nil,
		recorded: content.Annotations[wellknown.AnnTopology],
		volume:   cmp.Or(ptr.Deref(content.Spec.Source.VolumeHandle, ""), content.Annotations[wellknown.AnnVolumeHandle]),
		node:     content.Labels[wellknown.LabelSnapshotNode],
	}
}

// KnownPlace returns where a source is, if that takes no request.
func (r *Resolver) KnownPlace(source Resolved) (topology.Place, error) {
	if source.Kind == translate.KindClaim {
		return source.ofPV, nil
	}
	recorded, err := topology.ParsePlace(source.recorded)
	if err != nil {
		return nil, queue.Retryf("the annotation %s of VolumeSnapshotContent %s: %w", wellknown.AnnTopology, source.Content, err).
			WithHint("Have an administrator correct or remove that annotation")
	}
	if recorded != nil {
		return recorded, nil
	}
	if place := translate.PlaceOfVolumes(r.Driver.Name, r.Cluster.Volumes.ByIndex(cluster.OfHandle(source.volume))...); place != nil {
		return place, nil
	}
	if source.node != "" {
		return topology.PlaceOfNode(source.node), nil
	}
	return nil, nil
}

// FindPlace is KnownPlace, and then a search. For an import it reads the other contents of the same snapshot.
// With allPVs it also reads the PVs that the cache lacks, which under --node-deployment are the other nodes'.
func (r *Resolver) FindPlace(ctx context.Context, source Resolved, allPVs bool) (topology.Place, error) {
	place, err := r.KnownPlace(source)
	if place != nil || err != nil {
		return place, err
	}
	volume := source.volume
	if source.isImport {
		others, err := r.sameSnapshot(ctx, source)
		if err != nil {
			return nil, err
		}
		for _, other := range others {
			// A mistake on another content is no reason to fail this one.
			if place, _ := r.KnownPlace(other); place != nil {
				return place, nil
			}
			volume = cmp.Or(volume, other.volume)
		}
	}
	if !allPVs || volume == "" {
		return nil, nil
	}
	return r.searchPVs(ctx, volume)
}

// listLifetime is how long a list of contents is shared.
const listLifetime = time.Minute

// contentList has the driver's contents by the handle of their snapshot.
type contentList struct{ byHandle map[string][]Resolved }

// sameSnapshot finds none without the permission to list contents, which upstream's provisioner and any snapshotter have.
// A list that has the import has the contents that were there before it, so it serves all retries and all such imports.
func (r *Resolver) sameSnapshot(ctx context.Context, source Resolved) ([]Resolved, error) {
	unlock, err := r.listing.Lock(ctx, contents().Resource)
	if err != nil {
		return nil, err
	}
	defer unlock()
	isSource := func(other Resolved) bool { return other.Content == source.Content }
	if last := r.listed.Load(); last != nil && slices.ContainsFunc(last.byHandle[source.Handle], isSource) {
		return last.byHandle[source.Handle], nil
	}
	list := &contentList{byHandle: map[string][]Resolved{}}
	err = cluster.EachCustom(ctx, r.Cluster, contents(), func(content *snapshotv1.VolumeSnapshotContent) {
		if content.Spec.Driver == r.Driver.Name {
			found := resolvedFrom(translate.Source{Kind: translate.KindSnapshot}, content)
			list.byHandle[found.Handle] = append(list.byHandle[found.Handle], found)
		}
	})
	if err != nil && !apierrors.IsForbidden(err) {
		return nil, fmt.Errorf("cannot list VolumeSnapshotContents, to find where %s is: %w", describe(source.Source), err)
	}
	r.listed.Store(list)
	if r.expiry != nil {
		r.expiry.Stop()
	}
	r.expiry = time.AfterFunc(listLifetime, func() { r.listed.CompareAndSwap(list, nil) })
	return list.byHandle[source.Handle], nil
}

func (r *Resolver) searchPVs(ctx context.Context, handle string) (topology.Place, error) {
	for page := (metav1.ListOptions{Limit: 250}); ; {
		list, err := r.Cluster.Client.CoreV1().PersistentVolumes().List(ctx, page)
		if err != nil {
			return nil, fmt.Errorf("cannot list PVs, to find where the data source is: %w", err)
		}
		var same []*corev1.PersistentVolume
		for i := range list.Items {
			if pv := &list.Items[i]; translate.Handle(pv, r.Driver.Name) == handle {
				same = append(same, pv)
			}
		}
		if place := translate.PlaceOfVolumes(r.Driver.Name, same...); place != nil || list.Continue == "" {
			return place, nil
		}
		page.Continue = list.Continue
	}
}
