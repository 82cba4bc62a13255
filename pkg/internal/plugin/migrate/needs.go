package migrate

import (
	"cmp"
	"strconv"
	"strings"

	"github.com/csi-outrigger/outrigger/pkg/internal/role"
	"github.com/csi-outrigger/outrigger/pkg/internal/roles"
)

func (s *sidecar) permissions() (all []role.Permission) {
	for _, spec := range s.runningRoles() {
		all = append(all, roles.All().Permissions(spec)...)
	}
	return all
}

// holds reports whether an Outrigger may meet a condition. A manifest does not tell what its driver can do, nor what its classes
// use, so only the command line rules one out.
func (s *sidecar) holds(condition role.Condition) bool {
	gate := func(name string, fallback bool) bool {
		if on, given := s.gates()[name]; given {
			return on
		}
		return fallback
	}
	ownerLevel, _ := strconv.Atoi(cmp.Or(s.value("capacity-ownerref-level"), "1"))
	holds, known := map[role.Condition]bool{
		role.Elected:                        s.enabled("leader-election"),
		role.Journaled:                      s.value("journal") != "off",
		role.NotOnNode:                      !s.enabled("node-deployment"),
		"capacity.enabled":                  s.enabled("enable-capacity"),
		"capacityReadsPod":                  ownerLevel >= 0,
		"capacityReadsReplicaSet":           ownerLevel >= 2,
		"provisioner.topology":              gate("Topology", true),
		"provisioner.crossNamespaceSources": gate("CrossNamespaceVolumeDataSource", gate("AllAlpha", false)),
		"snapshotter.groups":                gate("CSIVolumeGroupSnapshot", true),
	}[condition]
	return holds || !known
}

// placeOf returns the namespace of a permission, if a migration has to see to it.
func (s *sidecar) placeOf(p role.Permission) (namespace string, applies bool) {
	switch p.In {
	case role.WhereSecretsAre:
		// Outrigger reads the Secrets that upstream read. Where a driver's manifests keep those from it, they mean to.
		return "", false
	case role.InLeaseNamespace:
		namespace = s.leaseNamespace()
	case role.InOwnNamespace:
		namespace = s.journalNamespace()
	case role.InWorkNamespace:
		namespace = cmp.Or(s.env["NAMESPACE"], s.journalNamespace())
		if isForCapacity := len(p.When) > 0; !isForCapacity {
			namespace = cmp.Or(s.value("recycler-namespace"), s.journalNamespace())
		}
	}
	return namespace, p.Applies(s.holds) && !strings.Contains(namespace, "$(")
}
