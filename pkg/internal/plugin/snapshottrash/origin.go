package snapshottrash

import (
	"encoding/json"

	"k8s.io/apimachinery/pkg/types"

	"github.com/csi-outrigger/outrigger/pkg/internal/mark"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// origin is what a restore stores in wellknown.AnnRestoredFrom. It is zero for any other content.
type origin struct {
	// Snapshot is the deleted VolumeSnapshot, as "namespace/name". Content and UID are those of the content that is replaced.
	Snapshot string    `json:"snapshot"`
	Content  string    `json:"content"`
	UID      types.UID `json:"uid"`
	// For is the new content's name and destination, so that a backup's copy counts for nothing.
	For           string `json:"for"`
	Doubt         doubt  `json:"doubt,omitempty"`
	WasNeverReady bool   `json:"wasNeverReady,omitempty"`
}

// doubt is why the driver may have deleted the snapshot.
type doubt string

const (
	noDoubt doubt = ""
	// unconfirmed lasts until the old content has proved unchanged while the new one existed.
	unconfirmed doubt = "unconfirmed"
	// deletionBegun lasts for good.
	deletionBegun doubt = "deletionBegun"
)

func destination(content, namespace, name string) string {
	return content + "," + namespace + "/" + name
}

func originOf(c *Content) (o origin) {
	ref := c.Spec.VolumeSnapshotRef
	if json.Unmarshal([]byte(c.Annotations[wellknown.AnnRestoredFrom]), &o) != nil || o.For != destination(c.Name, ref.Namespace, ref.Name) {
		return origin{}
	}
	return o
}

func (o origin) String() string {
	text, _ := json.Marshal(o) // it has only strings and a bool
	return string(text)
}

func (o origin) change() mark.Change { return mark.Change{wellknown.AnnRestoredFrom: new(o.String())} }

// is also holds for the trash's copy of that content, and for the original of that copy.
func (o origin) is(old *Content) bool {
	return o.Content != "" && (old.UID == o.UID || old.Name == mark.TrashName(o.UID) || mark.TrashName(old.UID) == o.Content)
}

// isUnfinished says that a restore made it, and no VolumeSnapshot has taken it yet.
func isUnfinished(c *Content) bool {
	return originOf(c).Content != "" && c.Spec.VolumeSnapshotRef.UID == "" && c.DeletionTimestamp == nil
}

func (t Target) wasRestoredAs(c *Content) bool {
	o := originOf(c)
	return o.Content != "" && (o.Content == t.Content || t.Content == "" && o.Snapshot == t.Namespace+"/"+t.Snapshot)
}
