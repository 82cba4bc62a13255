package migrate

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"go.yaml.in/yaml/v3"

	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/manifest"
)

// processFlags are those of which a process has one, and that can differ without harm.
const processFlags = `automaxprocs vmodule logging-format log-flush-frequency log-json-info-buffer-size log-json-split-stream
	log-text-info-buffer-size log-text-split-stream`

// setting is something that one process has only one of.
type setting struct {
	what string
	read func(*sidecar) string
}

func flagSetting(name, fallback string) setting {
	return setting{"--" + name, func(s *sidecar) string { return canonical(cmp.Or(s.value(name), fallback)) }}
}

// checkAgreement fails if a sidecar differs from any of some others in a setting.
func checkAgreement(others []*sidecar, s *sidecar) error {
	for _, other := range others {
		if other.hasRole() && s.hasRole() && other.enabled("node-deployment") != s.enabled("node-deployment") {
			return fmt.Errorf("--node-deployment would confine the %s too", s.role.Name)
		}
		for _, shared := range sharedSettings(other, s) {
			if theirs, mine := shared.read(other), shared.read(s); theirs != mine {
				return fmt.Errorf("they differ in %s (%q and %q)", shared.what, theirs, mine)
			}
		}
	}
	return nil
}

func sharedSettings(a, b *sidecar) []setting {
	socket := setting{"the driver's socket", (*sidecar).socket}
	if !a.hasRole() || !b.hasRole() {
		return []setting{socket}
	}
	election := flagSetting("leader-election", "false")
	settings := []setting{
		socket,
		election,
		flagSetting("master", ""),
		{"their own namespace", (*sidecar).ownNamespace},
		{"the kubeconfig", (*sidecar).kubeconfig},
	}
	if election.read(a) != "false" {
		settings = append(settings,
			setting{"the Leases' namespace", (*sidecar).leaseNamespace},
			flagSetting("leader-election-lease-duration", "15s"),
			flagSetting("leader-election-renew-deadline", "10s"),
			flagSetting("leader-election-retry-period", "5s"),
			flagSetting("leader-election-labels", ""))
	}
	for _, gate := range slices.Sorted(maps.Keys(a.gates())) {
		if _, givenToBoth := b.gates()[gate]; givenToBoth {
			settings = append(settings, setting{"the feature gate " + gate, func(s *sidecar) string { return strconv.FormatBool(s.gates()[gate]) }})
		}
	}
	return settings
}

// canonical gives equal booleans and durations one spelling.
func canonical(value string) string {
	if b, err := strconv.ParseBool(value); err == nil {
		return strconv.FormatBool(b)
	}
	if d, err := time.ParseDuration(value); err == nil {
		return d.String()
	}
	return value
}

// mergeArgs joins the sidecars' command lines.
func (m *plan) mergeArgs(lines map[*sidecar]arguments) error {
	first := m.from[0]
	for _, arg := range lines[first] {
		m.args = append(m.args, scoped(first, arg, lines))
	}
	for _, s := range m.from[1:] {
		// These agree already, and only the first one's spelling is sure to fit the merged mounts.
		line := lines[s].without("csi-address", "kube-api-qps", "kube-api-burst")
		if first.hasRole() {
			line = line.without("kubeconfig")
		}
		for _, arg := range line {
			m.mergeArg(s, scoped(s, arg, lines))
		}
	}
	return m.mergeRateLimits()
}

// scoped gives a shared flag its role's prefix unless all have that value. Unprefixed, it would also replace the others' defaults.
func scoped(s *sidecar, arg argument, lines map[*sidecar]arguments) argument {
	if !s.role.Tuning.Has(arg.name) {
		return arg
	}
	for holder, line := range lines {
		if !holder.isOutrigger && !holder.role.Tuning.Has(arg.name) {
			continue
		}
		if other, given := line.get(arg.name); !given || other.value != arg.value {
			arg.name = s.role.Name + "-" + arg.name
			return arg
		}
	}
	return arg
}

func (m *plan) mergeArg(s *sidecar, arg argument) {
	switch kept, given := m.args.get(arg.name); {
	case given && kept.value == arg.value:
	case !given, arg.name == "feature-gates":
		m.args = append(m.args, arg)
	case arg.name == "v":
		mine, _ := strconv.Atoi(m.from[0].expand(kept.value))
		if theirs, _ := strconv.Atoi(s.value("v")); theirs > mine {
			m.args.set("v", arg.value)
		}
	case listed(processFlags, arg.name), arg.own, kept.own:
		m.notef("%s: dropped --%s=%s; the process has one, and it is %s.", s.name, arg.name, arg.value, kept.value)
	}
}

// mergeRateLimits takes the highest, because Outrigger gives each role the whole value and none should become slower.
func (m *plan) mergeRateLimits() error {
	if !slices.ContainsFunc(m.from, func(s *sidecar) bool { return s.value("kube-api-qps")+s.value("kube-api-burst") != "" }) {
		return nil
	}
	qps, err := m.highest("kube-api-qps", 5)
	if err != nil {
		return err
	}
	burst, err := m.highest("kube-api-burst", 10)
	if err != nil {
		return err
	}
	m.args.set("kube-api-qps", qps)
	m.args.set("kube-api-burst", burst)
	m.notef("each role has an API rate limit of its own, the highest that a sidecar had: %s a second, bursts of %s.", qps, burst)
	return nil
}

func (m *plan) highest(flag string, upstreamDefault float64) (string, error) {
	highest := 0.0
	for _, s := range m.from {
		if !s.hasRole() {
			continue
		}
		if s.isOutrigger && flag == "kube-api-qps" && s.value(flag)+s.value("kube-api-burst") == "" {
			return "-1", nil // unlike upstream, it has no limit by default
		}
		value, err := strconv.ParseFloat(cmp.Or(s.value(flag), "0"), 64)
		if err != nil {
			return "", fmt.Errorf("they would have one --%s, and %s is no number to compare", flag, s.value(flag))
		}
		if unlimited := value < 0; unlimited {
			return "-1", nil
		}
		highest = max(highest, cmp.Or(value, upstreamDefault))
	}
	return strconv.FormatFloat(highest, 'f', -1, 32), nil
}

const probes = "livenessProbe readinessProbe startupProbe"

// port is the port of the sidecar's HTTP server, or "" if it has none.
func (s *sidecar) port() string {
	address := cmp.Or(s.value("http-endpoint"), s.value("metrics-address"))
	return address[strings.LastIndex(address, ":")+1:]
}

// mergeHTTP keeps one HTTP server, with its ports, and points every probe at it.
func (m *plan) mergeHTTP(lines map[*sidecar]arguments) {
	kept := m.from[0]
	for _, s := range m.from[1:] {
		hasBetterFlag := kept.value("http-endpoint") == "" && s.value("http-endpoint") != ""
		if hasBetterFlag || kept.port() == "" && s.port() != "" {
			kept = s
		}
	}
	for _, flag := range []string{"http-endpoint", "metrics-address", "metrics-path"} {
		if arg, given := lines[kept].get(flag); given {
			m.args.set(flag, arg.value)
		} else {
			m.args = m.args.without(flag)
		}
	}
	others := slices.DeleteFunc(slices.Clone(m.from), func(s *sidecar) bool { return s == kept })
	ports := manifest.Items(kept.node, "ports")
	for _, other := range others {
		ports = m.mergePorts(ports, kept, other)
	}
	manifest.Set(m.node, "ports", manifest.List(ports...))
	for name := range strings.FieldsSeq(probes) {
		probe := manifest.Get(kept.node, name)
		for _, other := range others {
			probe = cmp.Or(probe, retarget(manifest.Get(other.node, name), kept, other))
		}
		manifest.Set(m.node, name, probe)
	}
}

func (m *plan) mergePorts(ports []*yaml.Node, kept, other *sidecar) []*yaml.Node {
	label := other.port()
	for _, port := range manifest.Items(other.node, "ports") {
		number, name := manifest.Text(port, "containerPort"), manifest.Text(port, "name")
		clashes := slices.ContainsFunc(ports, func(n *yaml.Node) bool {
			return manifest.Text(n, "containerPort") == number || name != "" && manifest.Text(n, "name") == name
		})
		switch {
		case number == other.port() && (clashes || number != kept.port()):
			if name != "" {
				label += " (" + name + ")"
			}
		case !clashes:
			ports = append(ports, port)
		case !slices.ContainsFunc(ports, func(n *yaml.Node) bool { return manifest.Equal(n, port) }):
			m.notef("dropped port %s of %s, which has the name or number of another.", number, other.name)
		}
	}
	if other.port() != "" && other.port() != kept.port() {
		m.droppedPorts = append(m.droppedPorts, other.port())
		m.notef("dropped port %s of %s. All roles' metrics are at port %s, path %s; update any Service or monitor that used the other.",
			label, other.name, kept.port(), cmp.Or(kept.value("metrics-path"), "/metrics"))
	}
	return ports
}

// retarget points a probe of the server that is gone at the one that stays.
func retarget(probe *yaml.Node, kept, gone *sidecar) *yaml.Node {
	if probe == nil || gone.port() == "" {
		return probe
	}
	if _, err := strconv.Atoi(kept.port()); err != nil {
		return nil
	}
	probe = manifest.Copy(probe)
	if action := cmp.Or(manifest.Get(probe, "httpGet"), manifest.Get(probe, "tcpSocket")); action != nil {
		manifest.Set(action, "port", manifest.Number(kept.port()))
		if manifest.Text(action, "path") == cmp.Or(gone.value("metrics-path"), "/metrics") {
			manifest.Set(action, "path", manifest.String(cmp.Or(kept.value("metrics-path"), "/metrics")))
		}
	}
	return probe
}
