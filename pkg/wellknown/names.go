package wellknown

import (
	"crypto/sha256"
	"fmt"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation"
)

// AttacherFinalizer returns upstream's finalizer for a driver.
//
//   - `external-attacher/<driver>` (on a VolumeAttachment and its PV): Holds both until the volume is detached.
//     In the driver's name, a dash replaces all but letters and digits.
func AttacherFinalizer(driver string) string {
	return "external-attacher/" + sanitize(driver)
}

// LeaseName is the name of the Lease that elects one role of a driver. A role
// that replaces one of upstream's sidecars has that one's Lease, so that the two exclude each other.
func LeaseName(role, driver string) string {
	name := driver
	switch role {
	case RoleProvisioner:
	case RoleAttacher:
		name = "external-attacher-leader-" + driver
	case RoleResizer:
		name = "external-resizer-" + driver
	case RoleSnapshotter:
		name = "external-snapshotter-leader-" + driver
	case RoleHealthMonitor:
		name = "external-health-monitor-leader-" + driver
	default:
		name = "outrigger-" + role + "-" + driver
	}
	return strings.ToLower(sanitize(name))
}

// CombinedLeaseName is the one Lease on which upstream's csi-sidecars elects all its controllers.
func CombinedLeaseName(driver string) string {
	return strings.ToLower(sanitize("csi-sidecars-" + driver))
}

// JournalName is the name of the ConfigMap with the journal of a driver's provisioner.
// The node is empty except under --node-deployment.
func JournalName(driver, node string) string { return journalName("outrigger-", driver, node) }

// AttacherJournalName is the same for the attacher. No driver's JournalName can equal it.
func AttacherJournalName(driver, node string) string {
	return journalName("outrigger.attacher.", driver, node)
}

// AuditName is the same for the audit's report.
func AuditName(driver, node string) string { return journalName("outrigger.audit.", driver, node) }

// JournalLeaseName is the name of the Lease that holds a journal in place of its ConfigMap. The hash keeps apart drivers and nodes
// whose names run together, and the dot keeps it from every LeaseName.
func JournalLeaseName(configMap, driver, node string) string {
	sum := sha256.Sum256([]byte(configMap + "/" + driver + "/" + node))
	suffix := fmt.Sprintf(".journal-%x", sum[:8])
	stem := configMap[:min(len(configMap), validation.DNS1123SubdomainMaxLength-len(suffix))]
	return strings.TrimRight(stem, ".-") + suffix
}

func journalName(prefix, driver, node string) string {
	name := prefix + strings.ToLower(driver)
	if node != "" {
		name += "." + node
	}
	if len(validation.IsDNS1123Subdomain(name)) > 0 {
		sum := sha256.Sum256([]byte(name))
		return fmt.Sprintf("%s%x", prefix, sum[:16])
	}
	return name
}

// sanitize follows upstream's rule for turning a driver's name into part of an object's.
func sanitize(name string) string {
	name = strings.Map(func(r rune) rune {
		if r >= 'a' && r <= 'z' || r >= 'A' && r <= 'Z' || r >= '0' && r <= '9' {
			return r
		}
		return '-'
	}, name)
	if strings.HasSuffix(name, "-") {
		name += "X"
	}
	return name
}
