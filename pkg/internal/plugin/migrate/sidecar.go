package migrate

import (
	"cmp"
	"errors"
	"fmt"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/manifest"
	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/sidecars"
	"github.com/csi-outrigger/outrigger/pkg/internal/role"
	"github.com/csi-outrigger/outrigger/pkg/internal/roles"
)

var reference = regexp.MustCompile(`\$\$|\$\([^)]+\)`)

// sidecar is one of upstream's containers, or an Outrigger that others join.
type sidecar struct {
	role role.Spec
	// roles are the names of all that it does.
	roles       []string
	isOutrigger bool
	name        string
	// source is the file's node, and node a copy that is free to change.
	source, node *yaml.Node
	args         arguments
	// env holds the variables whose values the manifest gives away.
	env map[string]string
	// home is the pod's namespace.
	home  string
	notes []string
}

func (s *sidecar) notef(format string, args ...any) {
	s.notes = append(s.notes, s.name+": "+fmt.Sprintf(format, args...))
}

func words(container *yaml.Node) []*yaml.Node {
	return append(manifest.Items(container, "command"), manifest.Items(container, "args")...)
}

func identify(container *yaml.Node) sidecars.Container {
	c := sidecars.Container{Name: manifest.Text(container, "name"), Image: manifest.Text(container, "image")}
	for _, word := range words(container) {
		c.Words = append(c.Words, manifest.Text(word))
	}
	return c
}

func readSidecar(w *workload, container *yaml.Node, spec role.Spec) (*sidecar, error) {
	s := &sidecar{
		role: spec, roles: []string{spec.Name}, name: manifest.Text(container, "name"),
		source: container, node: manifest.Copy(container), home: w.home,
	}
	for _, field := range []string{"command", "args", "env", "volumeMounts", "ports"} {
		if n := manifest.Get(s.node, field); n != nil && n.Kind != yaml.SequenceNode {
			return nil, fmt.Errorf("its %s is not a list", field)
		}
	}
	s.readEnv()
	line, err := s.takeCommand()
	if err != nil {
		return nil, err
	}
	if err := s.parseArgs(line); err != nil {
		return nil, err
	}
	s.dropBeatenFlags()
	if s.isLiveness() {
		s.keepLivenessPort()
	}
	s.pinOldDefaults(w.releases)
	s.dropExecs()
	s.keepUser(w)
	if config := s.env["KUBECONFIG"]; !spec.Upstream.ReadsKubeconfigVariable && config != "" && config != s.value("kubeconfig") {
		s.notef("it ignored $KUBECONFIG, but Outrigger obeys it; remove the variable unless you mean that.")
	}
	return s, nil
}

// dropBeatenFlags drops a shared flag that it also has with its role's prefix, as a merge would give both one name.
func (s *sidecar) dropBeatenFlags() {
	for _, flag := range role.TuningFlags() {
		if _, given := s.args.get(s.role.Name + "-" + flag); given {
			s.args = s.args.without(flag)
		}
	}
}

func (s *sidecar) readEnv() {
	s.env = map[string]string{}
	for _, v := range manifest.Items(s.node, "env") {
		switch name := manifest.Text(v, "name"); {
		case manifest.Get(v, "valueFrom") == nil:
			s.env[name] = s.expand(manifest.Text(v, "value"))
		case manifest.Text(v, "valueFrom", "fieldRef", "fieldPath") == "metadata.namespace":
			s.env[name] = s.home
		default:
			delete(s.env, name)
		}
		if ref := manifest.Get(v, "valueFrom", "resourceFieldRef"); manifest.Text(ref, "containerName") == s.name {
			manifest.Set(ref, "containerName", nil)
		}
	}
}

// takeCommand removes the container's command, and returns the words that follow the program.
func (s *sidecar) takeCommand() ([]*yaml.Node, error) {
	line := words(s.node)
	hasCommand := len(manifest.Items(s.node, "command")) > 0
	manifest.Set(s.node, "command", nil)
	if !hasCommand {
		return line, nil
	}
	program := path.Base(line[0].Value)
	isUpstream := program == s.role.Name || program == combinedProgram || sidecars.Named(program) != ""
	if !isUpstream || strings.HasSuffix(program, ".sh") {
		return nil, fmt.Errorf("its command runs %q, which Outrigger's image does not have; start the sidecar directly, with its flags in args",
			line[0].Value)
	}
	return line[1:], nil
}

// expand replaces $(NAME) as the kubelet will, where the value is known.
func (s *sidecar) expand(text string) string { return substitute(text, s.env) }

func substitute(text string, env map[string]string) string {
	return reference.ReplaceAllStringFunc(text, func(ref string) string {
		if value, known := env[strings.Trim(ref, "$()")]; known {
			return value
		}
		return ref
	})
}

// value is a flag's expanded value, or "" if it is not given.
func (s *sidecar) value(flag string) string {
	arg, _ := s.args.get(flag)
	return s.expand(arg.value)
}

func (s *sidecar) enabled(flag string) bool {
	on, _ := strconv.ParseBool(s.value(flag))
	return on
}

func (s *sidecar) kubeconfig() string {
	if s.role.Upstream.ReadsKubeconfigVariable {
		return cmp.Or(s.env["KUBECONFIG"], s.value("kubeconfig"))
	}
	return s.value("kubeconfig")
}

// ownNamespace is the one that the sidecar takes for its pod's.
func (s *sidecar) ownNamespace() string { return cmp.Or(s.env["POD_NAMESPACE"], s.home) }

func (s *sidecar) journalNamespace() string {
	return cmp.Or(s.value("journal-namespace"), s.ownNamespace())
}

func (s *sidecar) leaseNamespace() string {
	return cmp.Or(s.value("leader-election-namespace"), s.ownNamespace())
}

// socket names the driver's socket by its volume, since two containers may mount that at different paths.
func (s *sidecar) socket() string {
	address := path.Clean(strings.TrimPrefix(cmp.Or(s.value("csi-address"), "/run/csi/socket"), "unix:"))
	socket, longest := address, 0
	for _, mount := range manifest.Items(s.node, "volumeMounts") {
		dir := strings.TrimSuffix(mountPath(mount), "/") + "/"
		if rest, inside := strings.CutPrefix(address+"/", dir); inside && len(dir) > longest {
			sub := manifest.Text(mount, "subPath") + manifest.Text(mount, "subPathExpr")
			socket, longest = path.Join(sub, rest)+" in volume "+manifest.Text(mount, "name"), len(dir)
		}
	}
	return socket
}

func mountPath(mount *yaml.Node) string { return path.Clean(manifest.Text(mount, "mountPath")) }

// dropExecs removes the probes and hooks that run a program: Outrigger's image holds no other.
func (s *sidecar) dropExecs() {
	for _, holder := range []*yaml.Node{s.node, manifest.Get(s.node, "lifecycle")} {
		for _, key := range manifest.Keys(holder) {
			if manifest.Get(holder, key, "exec") != nil {
				manifest.Set(holder, key, nil)
				s.notef("dropped its %s, which runs a program that Outrigger's image does not have.", key)
			}
		}
	}
}

// keepUser keeps the sidecar root, as upstream's images are. Outrigger's is not, and could not open a root-owned socket.
func (s *sidecar) keepUser(w *workload) {
	setting := func(key string) string {
		return cmp.Or(manifest.Text(s.node, "securityContext", key), manifest.Text(w.pod, "spec", "securityContext", key))
	}
	if setting("runAsUser") != "" || setting("runAsNonRoot") == "true" {
		return
	}
	context := manifest.Get(s.node, "securityContext")
	if len(manifest.Keys(context)) == 0 {
		context = &yaml.Node{Kind: yaml.MappingNode}
	}
	manifest.Set(context, "runAsUser", manifest.Number("0"))
	manifest.Set(s.node, "securityContext", context)
	s.notes = append(s.notes, "set runAsUser: 0, the user of upstream's images, so that the driver's socket still opens.")
}

func (s *sidecar) isLiveness() bool { return s.role.Name == role.LivenessProbe }

// keepLivenessPort gives the listener the address that it had, so that the driver's probe still reaches it.
func (s *sidecar) keepLivenessPort() {
	if endpoint, given := s.args.get("http-endpoint"); given && endpoint.value != "" {
		endpoint.name = "liveness-endpoint"
		s.args = append(s.args.without("http-endpoint", "health-port"), endpoint)
	} else if _, given := s.args.get("health-port"); !given {
		s.args.set("health-port", "9808")
	}
}

// controllers are its roles without the probe.
func (s *sidecar) controllers() []string {
	return slices.DeleteFunc(slices.Clone(s.roles), func(name string) bool { return name == role.LivenessProbe })
}

// hasRole is false for a container that only probes.
func (s *sidecar) hasRole() bool { return len(s.controllers()) > 0 }

func outriggerSpec() role.Spec {
	return role.Spec{Upstream: &role.Upstream{ReadsKubeconfigVariable: true}}
}

// readOutrigger reads the Outrigger of an earlier migration.
func readOutrigger(w *workload, container *yaml.Node) (*sidecar, error) {
	if identify(container).StandsInFor() != "" {
		return nil, errors.New("its image stands in for one sidecar")
	}
	s := &sidecar{
		role: outriggerSpec(),
		name: manifest.Text(container, "name"), source: container, node: manifest.Copy(container), home: w.home, isOutrigger: true,
	}
	s.readEnv()
	for _, word := range manifest.Items(s.node, "args") {
		name, value, hasValue := strings.Cut(word.Value, "=")
		if !strings.HasPrefix(name, "-") {
			return nil, errors.New("one of its flags has its value in a word of its own")
		}
		arg := argument{name: strings.TrimLeft(name, "-"), value: value, bare: !hasValue, source: word}
		if arg.bare {
			arg.value = "true"
		}
		s.args = append(s.args, arg)
	}
	s.roles = strings.Split(cmp.Or(s.value("controllers"), strings.Join(roles.All().Names(role.IsDefault), ",")), ",")
	s.roles = slices.DeleteFunc(s.roles, func(name string) bool { return name == "none" })
	if s.value("liveness-endpoint")+s.value("health-port") != "" {
		s.roles = append(s.roles, role.LivenessProbe)
	}
	return s, nil
}

// prepareForJoin keeps the values of its roles from reaching those that join.
func (s *sidecar) prepareForJoin() error {
	s.args = s.args.without("controllers")
	for _, flag := range role.TuningFlags() {
		shared, given := s.args.get(flag)
		if !given {
			continue
		}
		s.args = s.args.without(flag)
		for _, name := range s.controllers() {
			spec, _ := roles.All().Named(name)
			if spec.Tuning == nil {
				return errors.New("--" + flag + " would then set the other roles too")
			}
			own := shared
			own.name = name + "-" + flag
			if _, given := s.args.get(own.name); !given && spec.Tuning.Has(flag) {
				s.args = append(s.args, own)
			}
		}
	}
	return nil
}
