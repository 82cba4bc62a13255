package report

import (
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// Outage tells waiting objects of one absence of the driver, during which their role has no leader to do so.
type Outage struct {
	Events *Events
	told   map[corev1.ObjectReference]time.Time
}

// Tell gives each subject the Warning that its reconcile would, unless it has had that lately.
func (o *Outage) Tell(waiting []Subject, down error) {
	message, cause := describe(queue.RequeueOf(down)), Fact{wellknown.AnnCause, wellknown.CauseDriverDown}
	told := map[corev1.ObjectReference]time.Time{}
	for _, s := range waiting {
		for _, object := range s.Objects {
			told[object] = o.told[object]
			if time.Since(told[object]) > repeatWait {
				told[object] = time.Now()
				o.Events.emit(eventKey{object, corev1.EventTypeWarning, s.Failed, message, cause}, message)
			}
		}
	}
	o.told = told
}
