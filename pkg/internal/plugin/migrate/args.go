package migrate

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/manifest"
	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/sidecars"
	"github.com/csi-outrigger/outrigger/pkg/internal/role"
)

func listed(words, word string) bool { return slices.Contains(strings.Fields(words), word) }

type argument struct {
	name, value string
	// bare is a boolean given without a value.
	bare bool
	// own says that upstream has never read it: it is one of Outrigger's, or was added.
	own bool
	// source lends its quotes and comments. It is nil for a new argument.
	source *yaml.Node
}

type arguments []argument

// get returns the last use of a flag, which is the one that counts.
func (args arguments) get(name string) (argument, bool) {
	for _, arg := range slices.Backward(args) {
		if arg.name == name {
			return arg, true
		}
	}
	return argument{}, false
}

func (args arguments) without(names ...string) arguments {
	return slices.DeleteFunc(slices.Clone(args), func(a argument) bool { return slices.Contains(names, a.name) })
}

// set changes a flag where it stands, or adds it.
func (args *arguments) set(name, value string) {
	if i := slices.IndexFunc(*args, func(a argument) bool { return a.name == name }); i >= 0 {
		(*args)[i].value = value
		return
	}
	*args = append(*args, argument{name: name, value: value})
}

// put is set for a whole argument. Feature gates add up, so those are appended.
func (args *arguments) put(arg argument) {
	i := slices.IndexFunc(*args, func(a argument) bool {
		return a.name == arg.name && (a.name != "feature-gates" || a.value == arg.value)
	})
	if i < 0 {
		*args = append(*args, arg)
		return
	}
	arg.source = (*args)[i].source
	*args = slices.Concat((*args)[:i], arguments{arg}, (*args)[i+1:])
}

func (args arguments) node() *yaml.Node {
	var style yaml.Style
	if i := slices.IndexFunc(args, func(a argument) bool { return a.source != nil }); i >= 0 {
		style = args[i].source.Style & (yaml.SingleQuotedStyle | yaml.DoubleQuotedStyle)
	}
	var items []*yaml.Node
	for _, arg := range args {
		n := &yaml.Node{Kind: yaml.ScalarNode, Tag: "!!str", Style: style, Value: "--" + arg.name}
		if !arg.bare {
			n.Value += "=" + arg.value
		}
		if arg.source != nil {
			n.HeadComment, n.LineComment, n.FootComment = arg.source.HeadComment, arg.source.LineComment, arg.source.FootComment
		}
		items = append(items, n)
	}
	return manifest.List(items...)
}

var gluedVerbosity = regexp.MustCompile(`^-v(\d+)$`)

// parseArgs reads a command line as the sidecar did, keeping the last use of each flag.
func (s *sidecar) parseArgs(line []*yaml.Node) error {
	for len(line) > 0 {
		word := line[0].Value
		if !strings.HasPrefix(word, "-") {
			word = s.expand(word)
		}
		isFlag := strings.HasPrefix(word, "-") && word != "--"
		switch {
		case !strings.HasPrefix(line[0].Value, "-") && strings.Contains(word, "$("):
			return fmt.Errorf("the argument %q could be any flag; write the flag's name out", word)
		case !isFlag && (word == "--" || s.role.Upstream.StopsAtWord):
			s.notef("dropped the argument %q and the %d after it, which the sidecar never read.", word, len(line)-1)
			return nil
		case !isFlag:
			s.notef("dropped the argument %q, which is no flag and had no effect.", word)
			line = line[1:]
		default:
			arg, used, err := s.parseFlag(word, line)
			if err != nil {
				return err
			}
			s.addArg(arg)
			line = line[used:]
		}
	}
	return nil
}

// parseFlag reads the flag at the start of a line, and returns how many words it has.
func (s *sidecar) parseFlag(word string, line []*yaml.Node) (arg argument, used int, err error) {
	name, value, hasValue := strings.Cut(strings.TrimLeft(gluedVerbosity.ReplaceAllString(word, "-v=$1"), "-"), "=")
	name = strings.ReplaceAll(name, "_", "-")
	arg = argument{name: cmp.Or(role.RenamedFlags()[name], name), value: value, source: line[0]}
	known, isBool := (role.UpstreamFlags + " " + role.RetiredFlags + " " + s.role.Upstream.Flags).Lookup(arg.name)
	if flag, isOwn := ownFlags()[arg.name]; !known && isOwn {
		known, isBool, arg.own = true, flag.IsBool, true
	}
	switch {
	case !known:
		return arg, 0, fmt.Errorf("%q is not a flag of upstream's %s, nor of Outrigger; remove it if it is not needed",
			word, role.Program(s.role.Name))
	case hasValue:
		return arg, 1, nil
	case isBool:
		arg.value, arg.bare = "true", true
		return arg, 1, nil
	case len(line) == 1:
		return arg, 0, fmt.Errorf("its last argument, %s, lacks a value", word)
	}
	arg.value = line[1].Value
	return arg, 2, nil
}

func (s *sidecar) addArg(arg argument) {
	arg.name = cmp.Or(s.role.Aliases()[arg.name], arg.name)
	switch retired, _ := role.RetiredFlags.Lookup(arg.name); {
	case arg.name == "leader-election-type" && arg.value != "leases":
		s.notef("it elects by %s and Outrigger by Leases, so stop the old pods before the new ones start.", arg.value)
	case retired:
		s.notef("dropped --%s, which upstream has retired.", arg.name)
	case arg.name == "feature-gates":
		s.args = append(s.args, arg)
	default:
		s.args = append(s.args.without(arg.name), arg)
	}
}

// gates merges the uses of --feature-gates.
func (s *sidecar) gates() map[string]bool {
	gates := map[string]bool{}
	for _, arg := range s.args {
		if arg.name != "feature-gates" {
			continue
		}
		for gate := range strings.SplitSeq(s.expand(arg.value), ",") {
			if name, value, ok := strings.Cut(gate, "="); ok {
				gates[strings.TrimSpace(name)], _ = strconv.ParseBool(strings.TrimSpace(value))
			}
		}
	}
	return gates
}

// pinOldDefaults spells out the defaults that upstream has changed since the sidecar's release.
func (s *sidecar) pinOldDefaults(given map[string]sidecars.Release) {
	release, known := given[s.role.Name]
	if !known {
		release, known = identify(s.node).Release()
	}
	var open []string
	for _, old := range s.role.Upstream.OldDefaults {
		switch {
		case s.spellsOut(old):
		case !known:
			open = append(open, fmt.Sprintf("before v%d.%d the default was --%s=%s", old.Before, old.BeforeMinor, old.Flag, old.Value))
		case release.Before(old):
			s.args = append(s.args, argument{name: old.Flag, value: old.Value})
			s.notef("added --%s=%s, which was the default in v%d.", old.Flag, old.Value, release.Major)
		}
	}
	if len(open) > 0 {
		s.notef("its image does not tell upstream's release, so it counts as the latest; but %s. Pass --from-version=%s=VERSION.",
			strings.Join(open, ", and "), s.role.Name)
	}
}

func (s *sidecar) spellsOut(old role.OldDefault) (given bool) {
	if old.Flag != "feature-gates" {
		_, given = s.args.get(old.Flag)
		return given
	}
	gate, _, _ := strings.Cut(old.Value, "=")
	_, given = s.gates()[gate]
	return given
}
