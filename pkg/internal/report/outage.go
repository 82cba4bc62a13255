package report

import (
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// Outage tells waiting objects of one absence of the driver or of a permission, during which their role has no leader to do so.
type Outage struct {
	Events *Events
	told   map[corev1.ObjectReference]time.Time
}

// Tell gives each subject the Warning that its reconcile would, unless it has had that lately.
func (o *Outage) Tell(waiting []Subject, down error) {
	o.tell(waiting, describe(queue.RequeueOf(down)), Fact{wellknown.AnnCause, wellknown.CauseDriverDown})
}

// TellOff is Tell for a role that is off.
func (o *Outage) TellOff(waiting []Subject, why error) {
	o.tell(waiting, Clean("In the CSI driver's controller pod, "+why.Error(), 1024), Fact{})
}

func (o *Outage) tell(waiting []Subject, message string, cause Fact) {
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
