package migrate

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"

	"go.yaml.in/yaml/v3"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/manifest"
	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/sidecars"
	"github.com/csi-outrigger/outrigger/pkg/internal/role"
	"github.com/csi-outrigger/outrigger/pkg/internal/roles"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// Options are the choices that a manifest cannot answer.
type Options struct {
	// Image is Outrigger's.
	Image string
	// Driver is the driver's name, or several with commas. Empty means that the manifests say it.
	Driver string
	// Controllers names the sidecars to replace, or is "all". Empty means those of the default roles.
	Controllers []string
	// Namespace is where manifests that name none will be applied.
	Namespace string
	// FromVersions are upstream's releases, as provisioner=v4.0.1. They beat the images' tags. One without a name is the provisioner's.
	FromVersions []string
	// Args are flags to add to each Outrigger that runs a role.
	Args []string
	// Monitoring adds a metrics port, a PodMonitor and the alerts. The two objects get MonitoringLabels.
	Monitoring       bool
	MonitoringLabels map[string]string
	// NodePlugins lets a DaemonSet change for the sake of its liveness probe alone.
	NodePlugins bool
	// AsPatch asks for a Kustomize component in place of the rewritten file.
	AsPatch bool
}

// request is the options, read and checked.
type request struct {
	opts Options
	// choice names the sidecars to replace.
	choice   []string
	releases map[string]sidecars.Release
	added    additions
}

func newRequest(opts Options) (*request, error) {
	choice, choiceErr := chosen(opts.Controllers)
	releases, releasesErr := parseReleases(opts.FromVersions)
	added, addedErr := parseAdditions(opts.Args)
	var labelsErr error
	if len(opts.MonitoringLabels) > 0 && !opts.Monitoring {
		labelsErr = errors.New("--monitoring-labels needs --monitoring")
	}
	return &request{opts, choice, releases, added}, errors.Join(choiceErr, releasesErr, addedErr, labelsErr)
}

func (r *request) noSidecar() string {
	var programs []string
	for _, name := range r.choice {
		programs = append(programs, role.Program(name))
	}
	return "no controller here runs " + strings.Join(programs, " or ")
}

// foldable returns every sidecar that Outrigger can replace, in the order of a merge.
var foldable = sync.OnceValue(func() role.List {
	twins := slices.DeleteFunc(roles.All(), func(spec role.Spec) bool { return spec.Upstream == nil })
	liveness := role.Spec{Name: role.LivenessProbe, Upstream: &role.Upstream{Flags: "health-port probe-timeout", StopsAtWord: true}}
	return append(twins, liveness)
})

// chosen returns the names of the sidecars that Options.Controllers asks for.
func chosen(words []string) ([]string, error) {
	known := foldable().Names(role.Any)
	switch {
	case len(words) == 0:
		return foldable().Names(role.IsDefault), nil
	case slices.Contains(words, "all"):
		return known, nil
	}
	for _, word := range words {
		if !slices.Contains(known, word) {
			return nil, fmt.Errorf("--controllers has the unknown sidecar %q; use all, or any of %s", word, strings.Join(known, ", "))
		}
	}
	return words, nil
}

var givenRelease = regexp.MustCompile(`^(?:(?:csi-)?([a-z]+)=)?v?(\d{1,4})(?:\.(\d{1,4}))?(?:\.\d+)?$`)

// parseReleases reads Options.FromVersions.
func parseReleases(words []string) (map[string]sidecars.Release, error) {
	releases := map[string]sidecars.Release{}
	for _, word := range words {
		match := givenRelease.FindStringSubmatch(word)
		if match == nil {
			return nil, fmt.Errorf("--from-version has %q; write upstream's release as provisioner=v4.0.1", word)
		}
		name := cmp.Or(match[1], wellknown.RoleProvisioner)
		if _, known := foldable().Named(name); !known {
			return nil, fmt.Errorf("--from-version has the unknown sidecar %q; use any of %s", name, strings.Join(foldable().Names(role.Any), ", "))
		}
		major, _ := strconv.Atoi(match[2])
		minor, _ := strconv.Atoi(match[3])
		releases[name] = sidecars.Release{Major: major, Minor: minor}
	}
	return releases, nil
}

// kindResourceList is the input and the output of a KRM function.
const kindResourceList = "ResourceList"

// withFunctionConfig returns the options with those of a ResourceList's functionConfig, which is a ConfigMap or has a spec.
func (opts Options) withFunctionConfig(docs []*yaml.Node) (Options, error) {
	if len(docs) != 1 || manifest.Text(docs[0], "kind") != kindResourceList {
		return opts, nil
	}
	for _, field := range []string{"data", "spec"} {
		values := manifest.Get(docs[0], "functionConfig", field)
		for _, key := range manifest.Keys(values) {
			if err := opts.set(key, manifest.Text(values, key)); err != nil {
				return opts, fmt.Errorf("functionConfig.%s.%s: %w", field, key, err)
			}
		}
	}
	return opts, nil
}

func (opts *Options) set(key, value string) (err error) {
	list := strings.Split(strings.ReplaceAll(value, " ", ""), ",")
	switch {
	case value == "":
		return fmt.Errorf("it must be text, such as %q for a list", "provisioner,attacher")
	case key == "image":
		opts.Image = value
	case key == "driver":
		opts.Driver = value
	case key == "namespace":
		opts.Namespace = value
	case key == "controllers":
		opts.Controllers = list
	case key == "from-version":
		opts.FromVersions = list
	case key == "arg":
		opts.Args = strings.Fields(value)
	case key == "monitoring":
		opts.Monitoring, err = strconv.ParseBool(value)
	case key == "monitoring-labels":
		opts.MonitoringLabels, err = labels.ConvertSelectorToLabelsMap(value)
	case key == "node-plugins":
		opts.NodePlugins, err = strconv.ParseBool(value)
	default:
		return errors.New("the key is none of image, driver, namespace, controllers, from-version, arg, monitoring, " +
			"monitoring-labels and node-plugins")
	}
	return err
}
