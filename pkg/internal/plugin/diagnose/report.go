package diagnose

import (
	"cmp"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/csi-outrigger/outrigger/pkg/internal/report"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// Verdict is how things stand.
type Verdict string

// The verdicts, from best to worst.
const (
	// OK means that nothing is awaited.
	OK Verdict = "OK"
	// Waiting means that something is awaited, and nothing is known to be wrong.
	Waiting Verdict = "Waiting"
	// Stuck means that something is wrong.
	Stuck Verdict = "Stuck"
)

// patience is how long a step may take, without a word from anyone, before that is a finding.
const patience = 30 * time.Second

// Report explains one object.
type Report struct {
	Object  string  `json:"object"`
	Verdict Verdict `json:"verdict"`
	// Path is what the diagnosis walked through.
	Path     []Step    `json:"path"`
	Findings []Finding `json:"findings"`
	// Unread says what could not be read, and why.
	Unread []string `json:"unread,omitempty"`
	// Wants are objects that would sharpen the report, if added to the ClusterState.
	Wants []Ref `json:"-"`
}

// Step is one object on the way from a pod to its volume.
type Step struct {
	Kind  string `json:"kind"`
	Name  string `json:"name"`
	State string `json:"state"`
}

// Finding is one reason for a verdict.
type Finding struct {
	// Code is stable, for scripts.
	Code    string  `json:"code"`
	Verdict Verdict `json:"verdict"`
	Why     string  `json:"why"`
	// Fix has one thing to do on each line. One that destroys data says so first, and follows one that does not.
	Fix string `json:"fix,omitempty"`
}

// walk is one report in the making.
type walk struct {
	*view
	path     []Step
	findings []Finding
	// onlyStuck says that no other finding will be read, so none is worth a request.
	onlyStuck bool
	// keep says how to keep the data whose deletion is being diagnosed, if any is.
	keep advice
	// subject is what the findings are about, in a report on several objects.
	subject Ref
}

func (w *walk) step(kind, name, format string, args ...any) {
	w.path = appendNew(w.path, Step{kind, name, fmt.Sprintf(format, args...)})
}

func (w *walk) find(verdict Verdict, code, why string, fix advice) {
	if w.subject.Name != "" {
		why = w.subject.String() + ": " + why
	}
	w.findings = appendNew(w.findings, Finding{code, verdict, why, w.keep.before(fix).text})
}

// silence reports a step that nobody has said anything about. It becomes suspect with time.
func (w *walk) silence(since time.Time, task, driver string) {
	if w.Now.Sub(since) < patience || !w.read(Events) {
		w.find(Waiting, "InProgress", fmt.Sprintf("%s has been asked to %s.", driver, task), advice{})
		return
	}
	w.find(Stuck, "NoAnswer", fmt.Sprintf("%s was asked to %s %s ago, and has reported nothing.", driver, task, w.age(since)),
		checkController.with())
}

func (w *walk) verdict() Verdict {
	for _, verdict := range []Verdict{Stuck, Waiting} {
		if slices.ContainsFunc(w.findings, func(f Finding) bool { return f.Verdict == verdict }) {
			return verdict
		}
	}
	return OK
}

// UnreadKinds says what could not be read, and why.
func (s *ClusterState) UnreadKinds() []string {
	var lines []string
	for _, kind := range slices.Sorted(maps.Keys(s.Unread)) {
		lines = append(lines, fmt.Sprintf("%s (%s)", kind, s.Unread[kind]))
	}
	return lines
}

func kindWords() map[Kind]string {
	return map[Kind]string{
		Pods: "pod", Claims: "pvc", Volumes: "pv", Attachments: "volumeattachment", Snapshots: "volumesnapshot",
		StatefulSets: "statefulset", Deployments: "deployment",
	}
}

// String is the object as kubectl spells it, with its namespace.
func (r Ref) String() string {
	name := kindWords()[r.Kind] + "/" + r.Name
	if r.Namespace != "" {
		name += " in " + r.Namespace
	}
	return name
}

// Explain diagnoses a workload, a pod, a claim, a PV or a snapshot. It reports false if the state has no trace of it.
func Explain(s *ClusterState, target Ref) (Report, bool) {
	w := &walk{view: newView(s), path: []Step{}, findings: []Finding{}}
	switch {
	case s.Workload != nil && s.Workload.Ref == target:
		w.workload(s.Workload)
	case w.pods[target] != nil:
		w.pod(w.pods[target])
	case w.claims[target] != nil:
		w.claim(w.claims[target], w.activeUsers(target))
	case w.snapshots[target] != nil:
		w.snapshot(w.snapshots[target])
	case target.Kind == Claims:
		w.deletedClaim(target)
	case target.Kind == Volumes && w.volumes[target.Name] != nil:
		w.volumeAndClaim(w.volumes[target.Name])
	}
	return Report{target.String(), w.verdict(), w.path, w.findings, w.UnreadKinds(), w.wants()}, len(w.path) > 0
}

func names(all []string) string { return report.List(all, 3) }

func namesOf[T any](items []T, name func(T) string) string {
	var all []string
	for _, item := range items {
		all = append(all, name(item))
	}
	return names(all)
}

// sentence makes someone else's message fit into a line of a report.
func sentence(text string) string {
	text = strings.Join(strings.Fields(text), " ")
	if !strings.HasSuffix(text, ".") {
		text += "."
	}
	return text
}

// statement is a sidecar's latest word on an object. A diagnosis goes by its facts, and only shows its text.
type statement struct {
	text string
	at   time.Time
	// failed tells a failure from a wait, and cause is a value of wellknown.AnnCause or "".
	failed bool
	cause  string
	// advises says that the text has Outrigger's own advice.
	advises bool
}

// statementOf reads an event, which may be nil.
func statementOf(e *corev1.Event) statement {
	if e == nil {
		return statement{}
	}
	s := statement{text: e.Message, at: when(e), failed: e.Type == corev1.EventTypeWarning, advises: fromOutrigger(e)}
	cause, stated := e.Annotations[wellknown.AnnCause]
	if !stated {
		cause = guessCause(e.Message)
	}
	s.cause = cause
	return s
}

func fromOutrigger(e *corev1.Event) bool {
	return strings.HasSuffix(e.Source.Component, report.SourceSuffix)
}

// failedAt is a failure that an object's status tells of.
func failedAt(at time.Time, text string) statement {
	return statement{text: text, at: at, failed: true, cause: guessCause(text)}
}

// statementOfError reads the error in an attachment's status, which may be nil.
func statementOfError(failure *storagev1.VolumeError) statement {
	if failure == nil || failure.Message == "" {
		return statement{}
	}
	return failedAt(failure.Time.Time, failure.Message)
}

// statementOnVolume is a role's line of a PV's message, which outlasts events, with the facts of its event if that is still there.
func statementOnVolume(pv *corev1.PersistentVolume, role string, e *corev1.Event) statement {
	s, line := statementOf(e), report.StatusLine(pv, role)
	switch {
	case line == "":
		return s
	case e == nil:
		s.failed, s.cause = guessFailed(line), guessCause(line)
	}
	s.text, s.advises = line, true
	return s
}

// The rest guesses from sentences, for what states no facts: upstream's sidecars, and a message whose event has expired.

var (
	driverDown = regexp.MustCompile(`[Dd]river (\S+ )?is down|dial unix `)
	grpcCode   = regexp.MustCompile(
		`\b(InvalidArgument|OutOfRange|ResourceExhausted|PermissionDenied|Unauthenticated|DeadlineExceeded|NotFound|FailedPrecondition)\b`)
)

func guessCause(text string) string {
	if driverDown.MatchString(text) {
		return wellknown.CauseDriverDown
	}
	return ""
}

func guessFailed(line string) bool { return strings.Contains(line, "Next try") }

func guessAdvice(text string) advice {
	byCode := map[string]harmless{
		"InvalidArgument":    mendRequest,
		"OutOfRange":         mendSize,
		"ResourceExhausted":  freeCapacity,
		"PermissionDenied":   mendCredentials,
		"Unauthenticated":    mendCredentials,
		"DeadlineExceeded":   raiseTimeout,
		"NotFound":           checkExistence,
		"FailedPrecondition": checkBackendUse,
	}
	return cmp.Or(byCode[grpcCode.FindString(text)], removeOtherCause).with()
}

// quote reports a statement as a failure with that code or as a wait, and reports whether there was one.
func (w *walk) quote(code, whatFailed string, s statement) bool {
	switch {
	case s.text == "":
		return false
	case !s.failed:
		w.find(Waiting, "InProgress", sentence(s.text), advice{})
	case s.advises:
		w.find(Stuck, code, sentence(s.text), advice{})
	default:
		w.find(Stuck, code, sentence(whatFailed+": "+s.text), guessAdvice(s.text))
	}
	return true
}
