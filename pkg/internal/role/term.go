package role

import (
	"cmp"
	"context"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/client-go/kubernetes"
	"k8s.io/klog/v2"

	"github.com/csi-outrigger/outrigger/pkg/internal/cache"
	"github.com/csi-outrigger/outrigger/pkg/internal/call"
	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/driver"
	"github.com/csi-outrigger/outrigger/pkg/internal/inuse"
	"github.com/csi-outrigger/outrigger/pkg/internal/journal"
	"github.com/csi-outrigger/outrigger/pkg/internal/leader"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
	"github.com/csi-outrigger/outrigger/pkg/internal/report"
	"github.com/csi-outrigger/outrigger/pkg/internal/syncx"
)

// flushTimeout bounds the journal's last write, since a standby is waiting.
const flushTimeout = time.Second

// Term is one spell of leadership.
type Term struct {
	leader.Leadership
	// Driver makes no call past the Lease's renew deadline.
	Driver driver.Client
	// Journal is Env.Journal for this term.
	Journal journal.Config
}

// NewTerm returns a role's view of a term that it has won.
func NewTerm(env *Env, won leader.Leadership) *Term {
	t := &Term{Leadership: won, Journal: env.Journal}
	t.Driver = driver.Client{Driver: env.Driver, Timeout: env.Tuning.Timeout, Fence: won.Check}
	if won.Lease != "" {
		t.Journal.Election = &journal.Election{
			Lease: won.Lease, Transitions: won.Transitions, Since: won.Since,
			Seen: journal.Mark{UID: won.Journal, Commits: won.Commits}, Spare: won.Spare, Holder: won.Holder,
		}
	}
	return t
}

// Plan is what a role does in one term. Any part can be left out.
type Plan struct {
	// TermCaches are those that only a leader keeps.
	TermCaches []cache.Runner
	// Handlers turns changes into work, and returns the functions that stop that.
	Handlers func() (cancels []func())
	// Journal is run and flushed. Answered lists its records with no call in doubt, once every worker has stopped.
	Journal  *journal.Journal
	Answered func() []string
	// CatchUp are the caches that must show all that the last leader did.
	CatchUp []CatchUpper
	// EnqueueAll goes through the caches at the start, and again after each Resync if that is set.
	EnqueueAll func()
	Resync     time.Duration
	Queues     []Queue
	// Loops run beside the queues.
	Loops []func(acceptCtx context.Context)
}

// CatchUpper is a cache.
type CatchUpper interface {
	CatchUp(ctx context.Context, since time.Time)
}

// Queue takes work until acceptCtx ends, and returns when the running work has ended.
type Queue interface {
	Run(acceptCtx, callCtx context.Context)
}

// Run carries out a plan, and returns when the term is over. The order matters:
//
//  1. Handlers come before anything reads the caches, so that no change falls in between.
//  2. The journal takes over, which locks the last leader out and hands its records to the role.
//  3. The caches catch up, or a worker could repeat what the last leader has finished.
//  4. The queues run until AcceptCtx ends, and drain until CallCtx does.
//  5. The journal is flushed last, when no worker can change it, and while the Lease is still held.
func (t *Term) Run(plan Plan) {
	var services sync.WaitGroup
	defer services.Wait()
	servicesCtx, stopServices := context.WithCancel(t.LeaseCtx)
	defer stopServices()

	for _, termCache := range plan.TermCaches {
		services.Go(func() { termCache.Run(servicesCtx) })
	}
	if cache.WaitLoaded(t.AcceptCtx, plan.TermCaches...) != nil {
		return
	}
	if plan.Handlers != nil {
		for _, cancel := range plan.Handlers() {
			defer cancel()
		}
	}
	if plan.Journal != nil {
		services.Go(func() { plan.Journal.Run(servicesCtx) })
		defer t.flush(plan)
	}
	if t.catchUp(plan.CatchUp) {
		t.work(plan)
	}
}

// catchUp reports false if the term ended first.
func (t *Term) catchUp(caches []CatchUpper) bool {
	var waits sync.WaitGroup
	for _, each := range caches {
		waits.Go(func() { each.CatchUp(t.AcceptCtx, t.NoLeaderSince) })
	}
	waits.Wait()
	return t.AcceptCtx.Err() == nil
}

func (t *Term) work(plan Plan) {
	var workers sync.WaitGroup
	defer workers.Wait()
	for _, q := range plan.Queues {
		workers.Go(func() { q.Run(t.AcceptCtx, t.CallCtx) })
	}
	for _, loop := range plan.Loops {
		workers.Go(func() { loop(t.AcceptCtx) })
	}
	if plan.EnqueueAll == nil {
		return
	}
	enqueueAll := func() { syncx.Try(t.AcceptCtx, plan.EnqueueAll) }
	enqueueAll()
	syncx.Every(t.AcceptCtx, plan.Resync, enqueueAll)
}

func (t *Term) flush(plan Plan) {
	if t.LeaseCtx.Err() != nil {
		return
	}
	var answered []string
	if plan.Answered != nil {
		answered = plan.Answered()
	}
	ctx, cancel := context.WithTimeout(t.LeaseCtx, flushTimeout)
	defer cancel()
	if err := plan.Journal.Stop(ctx, answered); err != nil {
		klog.FromContext(ctx).Info("Left the journal unflushed; the next leader takes over its records", "reason", err.Error())
	}
}

// Facts is what is known before the permissions are checked.
type Facts struct {
	Driver *driver.Driver
	Gates  Gates
	// Namespace is Outrigger's own.
	Namespace string
	// Topology says that the driver has one, and that its gate is on.
	Topology bool
	// Restarted says that the driver's capabilities have changed since the process began. What
	// would be a mistake at the start must then stop only the part that it concerns.
	Restarted bool
}

// Env is what a role works with. It lasts until the driver's capabilities change.
type Env struct {
	Facts
	Tuning Tuning
	// LateCallWait is how long an unanswered call may still take effect, and GiveUpAfter is --journal-give-up-after.
	LateCallWait, GiveUpAfter time.Duration

	// Cluster has the shared caches, and a client with the role's own rate limit.
	Cluster *cluster.Cluster
	// Journal has no Store if the role keeps none, or lacks its permissions.
	Journal journal.Config
	// JournalOf is another role's journal, with no Store unless that permission of the Spec lets this role read it.
	JournalOf func(role string, read Permission) journal.Config
	InUse     *inuse.Checker
	// Granted reports whether some of the Spec's permissions apply and are all granted.
	Granted func(permissions ...Permission) bool
	// Guard is what the Spec's Guard returned.
	Guard    inuse.Reason
	Report   report.Config
	Registry prometheus.Registerer
	Queues   *queue.Metrics
	Host     Host

	// Waiting is for the role's Start to set. It lists, from the caches alone, the work that needs the driver.
	Waiting func() []report.Subject
}

// Calls prepares the role's calls to the driver.
func (e *Env) Calls() call.Caller { return call.Caller{Driver: e.Driver, Secrets: e.Cluster.Secrets} }

// NewQueue returns a queue with the role's backoff and metrics. Unless cfg says how many, it has the role's workers.
func NewQueue[K comparable](env *Env, cfg queue.Config[K]) *queue.Queue[K] {
	if !env.Tuning.WorkersPerClass {
		cfg.Class = nil
	}
	if cfg.Class != nil {
		cfg.Workers = env.Tuning.AllWorkers()
	}
	cfg.Workers, cfg.Backoff, cfg.Metrics = cmp.Or(cfg.Workers, env.Tuning.Workers), env.Tuning.Backoff, env.Queues
	return queue.New(cfg)
}

// Host is the process around a role.
type Host interface {
	// Runs reports whether this process has a role, and it is not off.
	Runs(role string) bool
	// NewClient returns a client with a rate limit of its own.
	NewClient(qps float32, burst int) kubernetes.Interface
	// ReportUnready logs why something that was asked for does not run, and makes the readiness check fail with it.
	ReportUnready(consequence string, cause error)
	// RunForProcess calls run in the background, with a context that ends after the last role has stopped for good.
	RunForProcess(run func(ctx context.Context))
}

// GuardEnv is what a Guard works with.
type GuardEnv struct {
	Cluster *cluster.Cluster
	Driver  *driver.Driver
	Host    Host
	// Journal is that of the guard's role. It has no Store if the guard's permissions are missing.
	Journal     journal.Config
	GiveUpAfter time.Duration
	// Go calls run in the background, with a context that ends after the roles have stopped.
	Go func(run func(ctx context.Context))
}
