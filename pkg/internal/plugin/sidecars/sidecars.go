// Package sidecars tells upstream's sidecars, and Outrigger, from a pod's other containers.
package sidecars

import (
	"cmp"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/csi-outrigger/outrigger/pkg/internal/role"
	"github.com/csi-outrigger/outrigger/pkg/internal/roles"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// Vendors rebuild the sidecars as ose-csi-external-attacher-rhel9, mirrored-sig-storage-csi-provisioner and the like.
var (
	anyRole      = strings.Join(roles.All().Names(role.HasUpstream), "|")
	upstreamName = regexp.MustCompile(`(?:^|[-_.])(?:csi|external)[-_](` + anyRole + `)(?:$|[-_.])`)
	livenessName = regexp.MustCompile(`(?:^|[-_.])liveness-?probe(?:$|[-_.])`)
	// Its agent, which ran on the nodes, is another program.
	healthName   = regexp.MustCompile(`(?:^|[-_.])(?:csi|external)[-_]health-monitor-controller(?:$|[-_.])`)
	combinedName = regexp.MustCompile(`(?:^|[-_.])csi-sidecars(?:$|[-_.])`)
	releaseInTag = regexp.MustCompile(`(?:^|[-_])v?(\d+)\.(\d+)\.\d`)
)

// Container is what identifies a container.
type Container struct {
	Name, Image string
	// Words are its command and its arguments.
	Words []string
}

// Named returns the sidecar that an image, a container or a program is named after, or "".
func Named(name string) string {
	if livenessName.MatchString(name) {
		return role.LivenessProbe
	}
	if healthName.MatchString(name) {
		return wellknown.RoleHealthMonitor
	}
	if match := upstreamName.FindStringSubmatch(name); match != nil {
		return match[1]
	}
	return ""
}

func (c Container) repositoryAndTag() (repository, tag string) {
	image, _, _ := strings.Cut(c.Image, "@")
	repository, tag, _ = strings.Cut(path.Base(image), ":")
	return repository, tag
}

func (c Container) mentions(flag string) bool {
	return slices.ContainsFunc(c.Words, func(word string) bool { return strings.Contains(word, flag) })
}

// Upstream returns the role of one of upstream's containers, and "" for any other.
func (c Container) Upstream() string {
	repository, tag := c.repositoryAndTag()
	if c.Image == "" || strings.Contains(repository, "outrigger") || c.mentions("--controllers=") {
		return ""
	}
	// Some mirrors keep all images in one repository, with their names in the tags.
	name := cmp.Or(Named(repository), Named(tag))
	if name == "" && c.mentions("-csi-address") {
		// The image is a placeholder or a bare digest.
		name = Named("csi-" + c.Name)
	}
	return name
}

// KeptFor returns a flag with which one of upstream's containers does work that Outrigger would not, or "".
// A value that comes from a variable counts as true.
func (c Container) KeptFor() string {
	spec, _ := roles.All().Named(c.Upstream())
	if spec.Upstream == nil || spec.Upstream.KeptFor == "" {
		return ""
	}
	for _, word := range c.Words {
		name, value, _ := strings.Cut(strings.TrimLeft(word, "-"), "=")
		if isOn, err := strconv.ParseBool(value); name == spec.Upstream.KeptFor && (isOn || err != nil) {
			return name
		}
	}
	return ""
}

// IsCombined reports whether the container is upstream's csi-sidecars, which runs several controllers.
func (c Container) IsCombined() bool {
	repository, tag := c.repositoryAndTag()
	isNamed := combinedName.MatchString(repository) || combinedName.MatchString(tag) || combinedName.MatchString(c.Name)
	return isNamed && c.mentions("-controllers") && !c.IsOutrigger()
}

// IsOutrigger goes by the image, or by what a migration writes.
func (c Container) IsOutrigger() bool {
	return strings.Contains(path.Base(c.Image), "outrigger") || strings.HasPrefix(c.Name, "outrigger") && c.mentions("--controllers=")
}

// StandsInFor returns the sidecar that an Outrigger's image is named after, or "".
func (c Container) StandsInFor() string {
	repository, _ := c.repositoryAndTag()
	return Named(repository)
}

// Release is a release of one of upstream's sidecars.
type Release struct{ Major, Minor int }

// Release reads upstream's release from the image's tag, if it is there.
func (c Container) Release() (Release, bool) {
	repository, tag := c.repositoryAndTag()
	match := releaseInTag.FindStringSubmatch(tag)
	hasOpenShiftsNumbers := strings.HasPrefix(repository, "ose-") || strings.HasPrefix(repository, "origin-")
	isNamedAfterIt := cmp.Or(Named(repository), Named(tag)) != ""
	if match == nil || hasOpenShiftsNumbers || !isNamedAfterIt {
		return Release{}, false
	}
	major, _ := strconv.Atoi(match[1])
	minor, _ := strconv.Atoi(match[2])
	return Release{major, minor}, true
}

// Before reports whether the release had an old default.
func (r Release) Before(old role.OldDefault) bool {
	return r.Major < old.Before || r.Major == old.Before && r.Minor < old.BeforeMinor
}
