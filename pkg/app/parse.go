package app

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/agnivade/levenshtein"
	"github.com/spf13/pflag"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/csi-outrigger/outrigger/pkg/internal/driver"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// parseOptions reads a command line. Its error is one line that names the flag.
func parseOptions(args []string) (*options, error) {
	o := newOptions()
	o.flags.SetOutput(io.Discard)
	args, err := o.respell(args)
	if err == nil {
		err = o.flags.Parse(args)
	}
	if err != nil || o.version {
		return o, err
	}
	for _, arg := range o.flags.Args() {
		// Templates leave empty strings behind, and "--flag true" means what it says.
		if arg != "" && arg != "true" {
			return o, fmt.Errorf("unexpected argument %q; a flag that is true or false takes its value after an = sign", arg)
		}
	}
	o.noteRemoved()
	o.inherit()
	if err := errors.Join(o.checkNumbers(), o.checkNames(), o.checkCombinations()); err != nil {
		first, _, _ := strings.Cut(err.Error(), "\n")
		return o, errors.New(first)
	}
	return o, nil
}

// respell lets a flag have one dash, as with upstream's attacher, and underscores for its dashes.
func (o *options) respell(args []string) ([]string, error) {
	out := slices.Clone(args)
	for i := 0; i < len(out) && out[i] != "--"; i++ {
		if len(out[i]) < 2 || out[i][0] != '-' {
			continue
		}
		name, value, hasValue := strings.Cut(strings.TrimPrefix(out[i][1:], "-"), "=")
		flag := o.flags.Lookup(strings.ReplaceAll(name, "_", "-"))
		switch {
		case name == "h" || name == "help":
			return nil, pflag.ErrHelp
		case flag == nil && strings.TrimRight(out[i], "0123456789") == "-v":
		case flag == nil:
			return nil, fmt.Errorf("unknown flag --%s; did you mean --%s?", name, nearest(name, o.flagNames()))
		case hasValue:
			out[i] = "--" + flag.Name + "=" + value
		default:
			if out[i] = "--" + flag.Name; flag.NoOptDefVal == "" {
				i++ // its value may start with a dash too
			}
		}
	}
	return out, nil
}

func (o *options) flagNames() []string {
	var names []string
	o.flags.VisitAll(func(f *pflag.Flag) {
		if !f.Hidden {
			names = append(names, f.Name)
		}
	})
	return names
}

func nearest(word string, known []string) string {
	return slices.MinFunc(known, func(a, b string) int {
		return levenshtein.ComputeDistance(word, a) - levenshtein.ComputeDistance(word, b)
	})
}

// renamed maps each removed flag that has a successor to it.
func renamed() map[string]string {
	return map[string]string{"enable-leader-election": "leader-election", "csiTimeout": "timeout"}
}

// bindRemoved accepts the flags that upstream has dropped and old manifests still pass.
func (o *options) bindRemoved(f *pflag.FlagSet) {
	for old, successor := range renamed() {
		flag := *f.Lookup(successor)
		flag.Name, flag.Hidden = old, true
		f.AddFlag(&flag)
	}
	for _, name := range []string{
		"provisioner", "connection-timeout", "leader-election-type", "leader-election-identity",
		"log-backtrace-at", "log-dir", "log-file", "log-file-max-size", "stderrthreshold", "alsologtostderrthreshold",
	} {
		f.String(name, "", "")
		f.Lookup(name).Hidden = true
	}
	for _, name := range []string{
		"enable-volume-group-snapshots", "logtostderr", "alsologtostderr", "add-dir-header",
		"one-output", "skip-headers", "skip-log-headers", "legacy-stderr-threshold-behavior",
	} {
		f.Bool(name, false, "")
		f.Lookup(name).Hidden = true
	}
}

func (o *options) noteRemoved() {
	var notes []string
	o.flags.Visit(func(f *pflag.Flag) {
		switch successor := renamed()[f.Name]; {
		case successor != "":
			o.flags.Lookup(successor).Changed = true
			notes = append(notes, fmt.Sprintf("--%s (taken as --%s)", f.Name, successor))
		case f.Hidden:
			notes = append(notes, "--"+f.Name+" (ignored)")
		}
	})
	for _, gate := range o.gates.removed() {
		notes = append(notes, "feature gate "+gate+" (ignored)")
	}
	if len(notes) > 0 {
		o.warnings = append(o.warnings, "these have been removed upstream and can be dropped: "+strings.Join(notes, ", "))
	}
}

// inherit gives each role the values of the shared flags, unless it has its own, and fills in the defaults that depend on other flags.
func (o *options) inherit() {
	for _, role := range []string{wellknown.RoleProvisioner, wellknown.RoleAttacher} {
		for _, name := range []string{"timeout", "worker-threads", "retry-interval-start", "retry-interval-max", "resync", "default-fstype"} {
			if shared, own := o.flags.Lookup(name), o.flags.Lookup(role+"-"+name); shared.Changed && !own.Changed {
				_ = own.Value.Set(shared.Value.String()) // the two have the same type
			}
		}
	}
	for _, r := range []*roleOptions{&o.all, &o.provisioner, &o.attacher} {
		// A start beyond the default maximum is meant; only a given maximum caps it.
		if !o.flags.Changed("retry-interval-max") && r.backoff.Max == 5*time.Minute {
			r.backoff.Max = max(r.backoff.Max, r.backoff.Start)
		}
	}
	if c := &o.capacity; c.enabled && c.ownerLevel >= 0 && os.Getenv("POD_NAME") == "" {
		c.ownerLevel = -1
		o.warnings = append(o.warnings, "POD_NAME is not set, so capacity objects have no owner and outlive an uninstall; set it from metadata.name")
	}
	if o.qps == 0 && o.flags.Changed("kube-api-burst") {
		o.qps = 5
	}
}

func (o *options) checkNumbers() error {
	var errs []error
	positive := []string{"timeout", "threads", "retry-interval-start", "retry-interval-max", "-lease-duration", "-renew-deadline", "-retry-period", "-burst", "capacity-qps", "poll-interval", "max-delay"}
	mayBeNegative := []string{"volume-name-uuid-length", "max-grpc-log-length", "capacity-ownerref-level", "kube-api-qps"}
	o.flags.Visit(func(f *pflag.Flag) {
		if !slices.Contains([]string{"duration", "int", "int32", "float32"}, f.Value.Type()) || slices.Contains(mayBeNegative, f.Name) {
			return
		}
		switch value := f.Value.String(); {
		case (value == "0" || value == "0s" || value[0] == '-') && slices.ContainsFunc(positive, func(end string) bool { return strings.HasSuffix(strings.ToLower(f.Name), end) }):
			errs = append(errs, fmt.Errorf("--%s is %s; it must be more than zero", f.Name, value))
		case value[0] == '-' || value == "NaN":
			errs = append(errs, fmt.Errorf("--%s is %s; it must be zero or more", f.Name, value))
		}
	})
	if n := o.provision.NameLength; n != -1 && (n < 1 || n > 32) {
		errs = append(errs, fmt.Errorf("--volume-name-uuid-length is %d; it must be -1, or from 1 to 32", n))
	}
	if e := o.election; e.enabled && e.duration <= e.renew {
		errs = append(errs, fmt.Errorf("--leader-election-lease-duration (%s) must be longer than --leader-election-renew-deadline (%s)", e.duration, e.renew))
	} else if e.enabled && e.renew <= e.retry {
		errs = append(errs, fmt.Errorf("--leader-election-renew-deadline (%s) must be longer than --leader-election-retry-period (%s)", e.renew, e.retry))
	}
	return errors.Join(errs...)
}

func (o *options) checkNames() (err error) {
	if o.socket, err = driver.SocketPath(o.socket); err != nil {
		return fmt.Errorf("--csi-address: %w", err)
	}
	roles := []string{wellknown.RoleProvisioner, wellknown.RoleAttacher, wellknown.RoleRecycler}
	for i, role := range o.controllers {
		if o.controllers[i] = strings.TrimSpace(role); !slices.Contains(roles, o.controllers[i]) {
			return fmt.Errorf("--controllers has the unknown role %q; the roles are %s", role, strings.Join(roles, ", "))
		}
	}
	if len(o.controllers) == 0 {
		return fmt.Errorf("--controllers is empty; name at least one of %s", strings.Join(roles, ", "))
	}
	if !slices.Contains([]string{journalAuto, journalRequired, journalOff}, o.journal) {
		return fmt.Errorf("--journal is %q; it must be auto, required or off", o.journal)
	}
	if len(validation.IsDNS1123Subdomain(o.provision.NamePrefix+"-00000000-0000-0000-0000-000000000000")) > 0 {
		return fmt.Errorf("--volume-name-prefix is %q; it must start a PV's name, so use lower-case letters, digits, dashes and dots", o.provision.NamePrefix)
	}
	for _, name := range []string{"journal-namespace", "leader-election-namespace", "recycler-namespace"} {
		if value := o.flags.Lookup(name).Value.String(); value != "" && len(validation.IsDNS1123Label(value)) > 0 {
			return fmt.Errorf("--%s is %q, which is not a namespace's name", name, value)
		}
	}
	for _, name := range []string{"http-endpoint", "metrics-address"} {
		value := o.flags.Lookup(name).Value.String()
		if _, _, err := net.SplitHostPort(value); value != "" && err != nil {
			return fmt.Errorf("--%s is %q; it must be host:port or :port", name, value)
		}
	}
	if !strings.HasPrefix(o.metricsPath, "/") || strings.ContainsAny(o.metricsPath, "{} \t") || slices.Contains(healthPaths(), o.metricsPath) {
		return fmt.Errorf("--metrics-path is %q; it must be a path of its own, such as /metrics", o.metricsPath)
	}
	return nil
}

func (o *options) checkCombinations() error {
	switch {
	case o.endpoint != "" && o.metricsAddress != "":
		return errors.New("--http-endpoint and --metrics-address are both set; keep --http-endpoint")
	case o.nodeDeployment && os.Getenv("NODE_NAME") == "":
		return errors.New("--node-deployment needs the variable NODE_NAME; set it from spec.nodeName")
	case o.nodeDeployment && o.election.enabled:
		return errors.New("--node-deployment and --leader-election are both set, which would let only one node work; drop --leader-election")
	case o.nodeDeployment && o.runs(wellknown.RoleRecycler):
		return errors.New("--controllers names the recycler, which cannot run under --node-deployment; run it in a Deployment of its own")
	}
	return nil
}

func (o *options) runs(role string) bool { return slices.Contains(o.controllers, role) }

// lateWait is --late-call-wait for a role.
func (o *options) lateWait(role roleOptions) time.Duration {
	if o.flags.Changed("late-call-wait") {
		return o.lateCallWait
	}
	return min(role.timeout, time.Minute)
}
