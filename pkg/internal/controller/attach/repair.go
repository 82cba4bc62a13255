package attach

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"path"
	"slices"
	"strings"

	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/klog/v2"

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/driver"
	"github.com/csi-outrigger/outrigger/pkg/internal/place"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
	"github.com/csi-outrigger/outrigger/pkg/internal/report"
	"github.com/csi-outrigger/outrigger/pkg/internal/syncx"
	"github.com/csi-outrigger/outrigger/pkg/internal/translate"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// endlessListPause is how many periods pass before a driver that never stopped paging is asked again.
const endlessListPause = 10

// repairer has the attachments that the backend has lost published again.
type repairer struct {
	cluster   *cluster.Cluster
	driver    backend
	options   *options
	setting   setting
	progress  *progress
	events    *events
	attaching *queue.Queue[string]
}

// run compares the attachments with the backend once a period, until ctx ends.
func (r *repairer) run(ctx context.Context) {
	pause := r.options.reconcileSync
	for pause > 0 && syncx.Sleep(ctx, pause) {
		err := r.findLost(ctx)
		pause = r.options.reconcileSync
		if errors.Is(err, driver.ErrEndlessList) {
			pause *= endlessListPause
		}
		if err != nil && ctx.Err() == nil {
			klog.FromContext(ctx).Error(err, "Cannot list the backend; nothing is repaired until the next pass", "after", pause)
		}
	}
}

// lostAttachment is one whose repair is due.
type lostAttachment struct {
	va      *storagev1.VolumeAttachment
	listing listing
	absence absence
}

// findLost compares the attachments with the backend's list, and publishes again those that it has dropped.
func (r *repairer) findLost(ctx context.Context) error {
	// Only what was attached before the list began, and has not changed since, can be judged by it.
	before := r.attachedNow()
	if len(before) == 0 {
		return nil
	}
	published, err := r.driver.Published(ctx, r.options.maxEntries)
	if err != nil && !errors.Is(err, driver.ErrUnmarkedEnd) {
		return err
	}
	list := newBackendList(r.cluster.Scope.Driver, published, err == nil)
	var lost []lostAttachment
	for name, was := range before {
		va := r.cluster.Attachments.Get(name)
		if va == nil || va.ResourceVersion != was.version {
			continue
		}
		s, known := listingOf(r.cluster, va, list)
		if !known {
			continue
		}
		if missing := r.noteListing(va, s, was.repairing); missing.due() && !was.repairing {
			lost = append(lost, lostAttachment{va, s, missing})
		}
	}
	firstNodesOnly := mayOmitNodes(published)
	for _, l := range r.capRepairs(ctx, lost) {
		r.startRepair(ctx, l, firstNodesOnly)
	}
	return nil
}

type attachedVersion struct {
	version   string
	repairing bool
}

func (r *repairer) attachedNow() map[string]attachedVersion {
	attached := map[string]attachedVersion{}
	for va := range r.cluster.Attachments.All() {
		if r.setting.covers(va) && va.Status.Attached && va.DeletionTimestamp == nil {
			attached[va.Name] = attachedVersion{va.ResourceVersion, r.progress.needs(attaching, va)}
		}
	}
	return attached
}

// listingOf returns what a list says of an attachment, if that can be told.
func listingOf(c *cluster.Cluster, va *storagev1.VolumeAttachment, list backendList) (s listing, known bool) {
	handle, nodeID := c.AttachmentHandle(va), cachedNodeID(c, va.Spec.NodeName)
	if handle == "" || nodeID == "" {
		return listing{}, false
	}
	pv := volumeOf(c, va)
	isInTree := c.Scope.InTree != "" && (pv == nil || pv.Spec.CSI == nil)
	if isInTree {
		repaired, err := translate.ListedHandle(c.Scope.Driver, handle, nodeID)
		if err != nil {
			return listing{}, false
		}
		handle = repaired
	}
	listed, found := list.nodesOf(handle)
	if mayBeOmitted := !list.isWhole || isInTree && place.ListsOf(c.Scope.Driver).OmitsInTree; !found && mayBeOmitted {
		return listing{}, false
	}
	return listing{listed: listed, nodeID: nodeID, publishedID: ownPublication(c, va).nodeID}, true
}

// backendList is one list of the backend.
type backendList struct {
	driver    string
	published map[string][]string
	// spellings has the listed handles by spellingKey.
	spellings map[string][]string
	// isWhole is false if it may have ended early.
	isWhole bool
}

func newBackendList(driver string, published map[string][]string, isWhole bool) backendList {
	l := backendList{driver: driver, published: published, spellings: map[string][]string{}, isWhole: isWhole}
	for handle := range published {
		key := l.spellingKey(handle)
		l.spellings[key] = append(l.spellings[key], handle)
	}
	return l
}

// spellingKey is the same for most handles that resemble each other: their last part, in lower case.
func (l backendList) spellingKey(handle string) string {
	key, _ := place.ComparableHandle(l.driver, handle)
	return strings.ToLower(path.Base(key))
}

// nodesOf looks for a volume under another spelling only if the list lacks its own.
func (l backendList) nodesOf(handle string) (nodeIDs []string, found bool) {
	if nodeIDs, found = l.published[handle]; found {
		return nodeIDs, true
	}
	for _, other := range l.spellings[l.spellingKey(handle)] {
		if place.SameVolume(l.driver, handle, other) || place.Resembles(handle, other) {
			nodeIDs, found = append(nodeIDs, l.published[other]...), true
		}
	}
	return nodeIDs, found
}

func (r *repairer) noteListing(va *storagev1.VolumeAttachment, s listing, repairing bool) absence {
	before := r.progress.of(va).absence
	now := before.after(s)
	if repairing {
		now.misses = 0 // the list may be older than the publish
	}
	if now == before {
		return now
	}
	r.progress.update(va.UID, func(s *state) { s.absence = now })
	if !r.cluster.HasAttachment(va.Name, va.UID) {
		r.progress.update(va.UID, func(s *state) { s.absence = absence{} }) // it has been forgotten meanwhile
	}
	if repairing && now.goneFromOldID() && !before.goneFromOldID() {
		r.attaching.Wake(va.Name) // that ends its wait for an unmount
	}
	return now
}

// capRepairs chooses those of one pass. The ones that a driver never lists come last, so that they cannot starve the rest.
func (r *repairer) capRepairs(ctx context.Context, lost []lostAttachment) []lostAttachment {
	if r.options.maxRepairs == 0 || len(lost) <= r.options.maxRepairs {
		return lost
	}
	klog.FromContext(ctx).Info("Repairing only some lost attachments in this pass", "lost", len(lost), "repairing", r.options.maxRepairs)
	rand.Shuffle(len(lost), func(i, j int) { lost[i], lost[j] = lost[j], lost[i] })
	slices.SortStableFunc(lost, func(x, y lostAttachment) int { return cmp.Compare(x.absence.repairs, y.absence.repairs) })
	return lost[:r.options.maxRepairs]
}

func (r *repairer) startRepair(ctx context.Context, l lostAttachment, firstNodesOnly bool) {
	va, logger := l.va, klog.FromContext(ctx).WithValues("attachment", l.va.Name, "node", l.va.Spec.NodeName)
	// Such a list looks the same whether the attachment is lost or not, so it earns a publish but no Warning.
	likelyOmitted := firstNodesOnly && len(l.listing.listed) == 1 && shareable(r.cluster, va) && !l.listing.idChanged()
	kind := quietRepair
	if l.absence.repairs == 0 && !likelyOmitted {
		kind = announcedRepair
		logger.Info("The backend has lost an attachment")
		r.events.warn(va, wellknown.ReasonAttachmentLost, lostMessage(va.Spec.NodeName, l.listing))
	} else {
		logger.V(2).Info("The backend does not list an attachment; attaching it again", "repairs", l.absence.repairs)
	}
	r.progress.update(va.UID, func(s *state) { s.absence, s.repair = l.absence.repaired(), kind })
	r.attaching.Add(va.Name)
}

func lostMessage(node string, s listing) string {
	if s.idChanged() {
		return fmt.Sprintf("The ID of node %s changed from %s to %s; attaching the volume to the new ID. "+
			"If the backend still has it on the old one afterwards, detach it there.",
			node, report.Clean(s.publishedID, 256), report.Clean(s.nodeID, 256))
	}
	return fmt.Sprintf("The backend no longer lists the volume as attached to node %s; attaching it again.", node)
}

const (
	// missesToBelieve is how many lists in a row must lack an attachment. CSI allows a list to miss volumes.
	missesToBelieve = 2
	// maxDoublings is where the backoff of repairs ends, at 64 lists.
	maxDoublings = 5
)

// listing is what one list of the backend says of an attachment.
type listing struct {
	// listed holds the IDs that its volume is published to.
	listed []string
	// nodeID is the node's present ID, and publishedID the one that was published to, if that is known.
	nodeID, publishedID string
}

// has allows for another letter case, unless that is all that tells the node's two IDs apart.
func (s listing) has(nodeID string) bool {
	if s.idChanged() && strings.EqualFold(s.nodeID, s.publishedID) {
		return slices.Contains(s.listed, nodeID)
	}
	return slices.ContainsFunc(s.listed, func(listed string) bool { return strings.EqualFold(listed, nodeID) })
}

func (s listing) idChanged() bool { return s.publishedID != "" && s.publishedID != s.nodeID }

// absence is what the latest lists have lacked of an attachment. The zero value is nothing.
type absence struct {
	nodeID string
	// misses counts the lists in a row without nodeID, since the last repair.
	misses int
	// oldMisses counts the lists in a row without publishedID, while the node has another.
	oldMisses int
	// repairs counts those since a list last had nodeID.
	repairs int
}

// after returns the absence once one more list is known.
func (a absence) after(s listing) absence {
	if a.nodeID != s.nodeID {
		a = absence{} // a new machine does not inherit the backoff
	}
	var next absence
	if !s.has(s.nodeID) {
		next.misses, next.repairs = a.misses+1, a.repairs
	}
	if s.idChanged() && !s.has(s.publishedID) {
		next.oldMisses = a.oldMisses + 1
	}
	if next != (absence{}) {
		next.nodeID = s.nodeID
	}
	return next
}

// due reports whether to publish again. Each repair that the lists do not show doubles the wait for the next.
func (a absence) due() bool { return a.misses >= missesToBelieve<<min(a.repairs, maxDoublings) }

func (a absence) repaired() absence {
	a.misses = 0
	a.repairs++
	return a
}

func (a absence) goneFromOldID() bool { return a.oldMisses >= missesToBelieve }

// mayOmitNodes reports whether a list may come from a driver that gives only the first node of a shared volume.
func mayOmitNodes(published map[string][]string) bool {
	for _, nodeIDs := range published {
		if len(nodeIDs) > 1 {
			return false
		}
	}
	return true
}
