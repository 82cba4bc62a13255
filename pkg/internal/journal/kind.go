package journal

import (
	"time"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// Kind says which role writes a journal. Each has its own, because each has its own leader.
type Kind int

// The kinds.
const (
	Provisioner Kind = iota
	Attacher
)

type traits struct {
	name   func(driver, node string) string
	label  string
	maxGap time.Duration
	// broken is logged when a commit fails.
	broken string
}

func (k Kind) traits() traits {
	if k == Attacher {
		// Its few workers each wait for a commit, so a longer gap would bound the rate of attaches.
		return traits{wellknown.AttacherJournalName, wellknown.RoleAttacher, 20 * time.Millisecond,
			"Cannot use the attacher's journal; if that lasts, attaching goes on without it and a crash can leave a volume published"}
	}
	return traits{wellknown.JournalName, "true", 160 * time.Millisecond, "Cannot use the journal; no volume is created until that is over"}
}

// Name is the name of the journal's ConfigMap.
func (c Config) Name() string { return c.Kind.traits().name(c.Driver, c.Node) }
