package role

import (
	"cmp"
	"fmt"
	"iter"
	"slices"
	"strings"
	"time"

	"github.com/spf13/pflag"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// Flags is the sidecar's flag set. A number must be zero or more, unless it is marked otherwise.
type Flags struct {
	*pflag.FlagSet
	checks   []func() error
	warnings []string
}

// The annotation of a flag whose number has another lower bound, and its values.
const (
	boundKey      = "lowerBound"
	boundPositive = "positive"
	boundNone     = "none"
)

// NewFlags returns an empty set.
func NewFlags() *Flags {
	f := &Flags{FlagSet: pflag.NewFlagSet("outrigger", pflag.ContinueOnError)}
	f.SortFlags = false
	return f
}

// Names lists the flags that are not hidden.
func (f *Flags) Names() (names []string) {
	f.VisitAll(func(flag *pflag.Flag) {
		if !flag.Hidden {
			names = append(names, flag.Name)
		}
	})
	return names
}

// Positive marks flags whose number must be more than zero.
func (f *Flags) Positive(names ...string) { f.setBound(boundPositive, names) }

// MayBeNegative marks flags whose number can be any.
func (f *Flags) MayBeNegative(names ...string) { f.setBound(boundNone, names) }

func (f *Flags) setBound(bound string, names []string) {
	for _, name := range names {
		if err := f.SetAnnotation(name, boundKey, []string{bound}); err != nil {
			panic(err) // the flag has not been bound
		}
	}
}

// NamespaceVar binds a flag that names a namespace.
func (f *Flags) NamespaceVar(value *string, name, usage string) {
	f.StringVar(value, name, "", usage)
	f.Check(func() error {
		if *value != "" && len(validation.IsDNS1123Label(*value)) > 0 {
			return fmt.Errorf("--%s is %q, which is not a namespace's name", name, *value)
		}
		return nil
	})
}

// Check adds a step to Validate. Its error is one line that names the flag and the fix.
func (f *Flags) Check(check func() error) { f.checks = append(f.checks, check) }

// Warn notes something to log once logging is set up.
func (f *Flags) Warn(warning string) { f.warnings = append(f.warnings, warning) }

// Warnings returns what Warn has noted.
func (f *Flags) Warnings() []string { return f.warnings }

// Validate returns the first mistake in a parsed command line.
func (f *Flags) Validate() (err error) {
	f.Visit(func(flag *pflag.Flag) { err = cmp.Or(err, checkNumber(flag)) })
	for _, check := range f.checks {
		if err == nil {
			err = check()
		}
	}
	return err
}

func checkNumber(flag *pflag.Flag) error {
	isNumber := slices.Contains([]string{"duration", "int", "int32", "float32"}, flag.Value.Type())
	bound := flag.Annotations[boundKey]
	if !isNumber || slices.Contains(bound, boundNone) {
		return nil
	}
	value := flag.Value.String()
	isZero := value == "0" || value == "0s"
	isInvalid := strings.HasPrefix(value, "-") || value == "NaN"
	switch {
	case slices.Contains(bound, boundPositive) && (isZero || isInvalid):
		return fmt.Errorf("--%s is %s; it must be more than zero", flag.Name, value)
	case isInvalid:
		return fmt.Errorf("--%s is %s; it must be zero or more", flag.Name, value)
	}
	return nil
}

// Tuning is the flags that upstream's sidecars share by name and not by value.
type Tuning struct {
	Timeout, Resync time.Duration
	Workers         int
	Backoff         queue.Backoff
	FSType          string
	ExtraMetadata   bool
	// WorkersPerClass says that Workers is for one class, and that others get theirs beside it.
	WorkersPerClass bool
	// Lacks lists the flags that mean nothing to the role.
	Lacks FlagNames
}

// AllWorkers is how many a queue has for all classes together. A queue gives one class at most half.
func (t *Tuning) AllWorkers() int {
	if t.WorkersPerClass {
		return 2 * t.Workers
	}
	return t.Workers
}

// Has reports whether a role has a shared flag with its own prefix. Its Tuning may be nil.
func (t *Tuning) Has(name string) bool {
	if t == nil {
		return false
	}
	lacks, _ := t.Lacks.Lookup(name)
	return !lacks && slices.Contains(TuningFlags(), name)
}

// DefaultBackoff is that of all upstream's sidecars.
func DefaultBackoff() queue.Backoff { return queue.Backoff{Start: time.Second, Max: 5 * time.Minute} }

// Bind adds the flags with a prefix, and with t's values as their defaults. Usage turns each one's meaning into its help.
func (t *Tuning) Bind(f *Flags, prefix string, usage func(meaning string) string) {
	t.flags().VisitAll(func(flag *pflag.Flag) {
		if lacks, _ := t.Lacks.Lookup(flag.Name); !lacks {
			flag.Name, flag.Usage = prefix+flag.Name, usage(flag.Usage)
			f.AddFlag(flag)
		}
	})
}

func (t *Tuning) flags() *Flags {
	f := NewFlags()
	f.DurationVar(&t.Timeout, "timeout", t.Timeout, "Time limit of one call to the driver.")
	f.IntVar(&t.Workers, "worker-threads", t.Workers, "Workers for each kind of operation.")
	f.DurationVar(&t.Backoff.Start, "retry-interval-start", t.Backoff.Start, "Wait after a first failure. It doubles with each further one.")
	f.DurationVar(&t.Backoff.Max, "retry-interval-max", t.Backoff.Max, "Longest wait between two tries.")
	f.DurationVar(&t.Resync, "resync", t.Resync, "How often every cached object is looked at again.")
	f.StringVar(&t.FSType, "default-fstype", t.FSType, "File system type where the class or the PV names none.")
	f.BoolVar(&t.ExtraMetadata, "extra-create-metadata", false, "Send the names of the Kubernetes objects as parameters of a create.")
	f.Positive("timeout", "worker-threads", "retry-interval-start", "retry-interval-max")
	return f
}

// TuningFlags returns their names.
func TuningFlags() []string { return new(Tuning).flags().Names() }

// Gate is a feature gate.
type Gate struct {
	Name    string
	Default bool
	// Stage, if set, is AllAlpha or AllBeta, which then sets this gate too.
	Stage string
}

// Gates holds the gates that were given.
type Gates map[string]bool

// Enabled returns a gate's value.
func (g Gates) Enabled(gate Gate) bool {
	if on, given := g[gate.Name]; given {
		return on
	}
	if on, given := g[gate.Stage]; given {
		return on
	}
	return gate.Default
}

// LivenessProbe is upstream's one sidecar that is no role: it has no Lease and needs no permission.
const LivenessProbe = "livenessprobe"

// Program returns the name of upstream's program for a role, or for LivenessProbe.
func Program(name string) string {
	switch name {
	case LivenessProbe:
		return name
	case wellknown.RoleHealthMonitor:
		return "csi-external-health-monitor-controller"
	default:
		return "csi-" + name
	}
}

// FlagNames is a list of flags, separated by white space. A name that ends in "?" is a boolean, which takes no second word.
type FlagNames string

// UpstreamFlags are those that all of upstream's sidecars have.
const UpstreamFlags FlagNames = `automaxprocs? csi-address default-fstype feature-gates http-endpoint kube-api-burst kube-api-qps
	kubeconfig leader-election? leader-election-labels leader-election-lease-duration leader-election-namespace
	leader-election-renew-deadline leader-election-retry-period log-flush-frequency log-json-info-buffer-size
	log-json-split-stream? log-text-info-buffer-size log-text-split-stream? logging-format metrics-address
	metrics-path retry-interval-max retry-interval-start timeout v version? vmodule worker-threads`

// RetiredFlags are those that only old releases took. The sidecar ignores them, and a migration drops them.
const RetiredFlags FlagNames = `provisioner connection-timeout leader-election-type leader-election-identity
	enable-volume-group-snapshots? log-backtrace-at log-dir log-file log-file-max-size stderrthreshold
	alsologtostderrthreshold logtostderr? alsologtostderr? add-dir-header? one-output? skip-headers? skip-log-headers?
	legacy-stderr-threshold-behavior?`

// RenamedFlags maps each retired flag that has a successor to it.
func RenamedFlags() map[string]string {
	return map[string]string{"enable-leader-election": "leader-election", "csiTimeout": "timeout"}
}

// All yields each name, and whether it is a boolean.
func (n FlagNames) All() iter.Seq2[string, bool] {
	return func(yield func(string, bool) bool) {
		for word := range strings.FieldsSeq(string(n)) {
			if !yield(strings.CutSuffix(word, "?")) {
				return
			}
		}
	}
}

// Lookup reports whether the list has a flag, and whether that is a boolean.
func (n FlagNames) Lookup(name string) (found, isBool bool) {
	for listed, isBool := range n.All() {
		if listed == name {
			return true, isBool
		}
	}
	return false, false
}
