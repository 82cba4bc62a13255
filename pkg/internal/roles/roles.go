// Package roles is the one list of roles. The sidecar, the plugin and the generators read it.
package roles

import (
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/attach"
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/audit"
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/health"
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/provision"
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/recycle"
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/resize"
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/snapshot"
	"github.com/csi-outrigger/outrigger/pkg/internal/role"
)

// All returns every role.
func All() role.List {
	return role.List{
		provision.Spec(),
		attach.Spec(),
		resize.Spec(),
		snapshot.Spec(),
		recycle.Spec(),
		audit.Spec(),
		health.Spec(),
	}
}
