package report

import (
	"context"
	"encoding/json"

	corev1 "k8s.io/api/core/v1"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// maxHandleBytes is far beyond any driver's handle, and far below what an annotation may hold.
const maxHandleBytes = 4096

// GivenUp is a volume or a snapshot that may be left in the backend. It has a name, a handle or both, and is a stored format.
type GivenUp struct {
	// Name is the one that the driver was asked for.
	Name   string `json:"name,omitempty"`
	Handle string `json:"handle,omitempty"`
	// Claim is a volume's, as "namespace/name", and Content a snapshot's.
	Claim   string `json:"claim,omitempty"`
	Content string `json:"content,omitempty"`
	// MayBeShared says that to delete it could erase what something else needs.
	MayBeShared bool `json:"mayBeShared,omitempty"`
}

// bounded leaves a handle as it is spelt, so that it can be compared.
func (g GivenUp) bounded() GivenUp {
	g.Name, g.Claim, g.Content = Clean(g.Name, 256), Clean(g.Claim, 320), Clean(g.Content, 256)
	if len(g.Handle) > maxHandleBytes {
		g.Handle = Clean(g.Handle, maxHandleBytes)
	}
	return g
}

func (g GivenUp) fact() Fact {
	encoded, _ := json.Marshal(g.bounded()) // it has only text and a bool
	return Fact{wellknown.AnnGivenUp, string(encoded)}
}

// GivenUpIn returns what a Warning has given up. Whoever can write to its namespace may have made it.
func GivenUpIn(event *corev1.Event) (_ GivenUp, found bool) {
	var g GivenUp
	err := json.Unmarshal([]byte(event.Annotations[wellknown.AnnGivenUp]), &g)
	g = g.bounded()
	return g, err == nil && (g.Name != "" || g.Handle != "")
}

// WarnGivenUp is Warning for what is left in the backend.
func (e *Events) WarnGivenUp(object corev1.ObjectReference, reason, message string, what GivenUp) {
	message = Clean(message, 1024)
	e.emit(eventKey{object, corev1.EventTypeWarning, reason, message, what.fact()}, message)
}

// WarnGivenUpNow is WarnNow for the same.
func (e *Events) WarnGivenUpNow(ctx context.Context, object corev1.ObjectReference, reason, message string, what GivenUp) error {
	return e.warnNow(ctx, object, reason, message, what.fact())
}
