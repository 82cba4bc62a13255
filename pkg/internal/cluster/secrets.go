package cluster

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"
	"unicode/utf8"

	"github.com/go-logr/logr"
	"golang.org/x/sync/singleflight"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/klog/v2"

	"github.com/csi-outrigger/outrigger/pkg/internal/cache"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
)

// secretTimeout ends a read that hangs, since every caller would wait for it.
const secretTimeout = time.Minute

// Secrets reads Secrets by name and reuses each for a short time. It never lists or watches them.
type Secrets struct {
	// owner bounds each read, which callers of several roles can share.
	owner  context.Context
	client typedcorev1.SecretsGetter
	ttl    time.Duration
	reads  singleflight.Group
	kept   keptSecrets

	mu     sync.Mutex
	values map[corev1.SecretReference]map[string]string
}

// NewSecrets returns an empty cache that reads until ctx ends.
func NewSecrets(ctx context.Context, client typedcorev1.SecretsGetter, ttl time.Duration) *Secrets {
	return &Secrets{owner: ctx, client: client, ttl: ttl, values: map[corev1.SecretReference]map[string]string{}}
}

// Get returns a Secret's data. A nil reference has none. A value that is not UTF-8 is an error: no CSI call could carry it.
func (s *Secrets) Get(ctx context.Context, ref *corev1.SecretReference) (map[string]string, error) {
	if ref == nil {
		return nil, nil
	}
	if data := s.cached(*ref); data != nil {
		return data, nil
	}
	return s.live(ctx, ref)
}

// live asks the API server.
func (s *Secrets) live(ctx context.Context, ref *corev1.SecretReference) (map[string]string, error) {
	key := cache.Key(ref.Namespace, ref.Name)
	var read singleflight.Result
	select {
	case read = <-s.reads.DoChan(key, func() (any, error) { return s.read(*ref) }):
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	if errors.As(read.Err, new(notTextError)) {
		return nil, read.Err
	}
	if read.Err != nil {
		return nil, fmt.Errorf("cannot read Secret %s: %w", key, read.Err)
	}
	return maps.Clone(read.Val.(map[string]string)), nil
}

// Changed returns the poll for a Secret appearing (if seen is nil) or getting other data. It does not wait for the cache to expire.
func (s *Secrets) Changed(ref *corev1.SecretReference, seen map[string]string) []queue.Poll {
	if ref == nil {
		return nil
	}
	digest := func(data map[string]string) string {
		return fmt.Sprintf("%x", sha256.Sum256(fmt.Appendf(nil, "%t%q", data == nil, data)))
	}
	before := digest(seen)
	return []queue.Poll{{
		Topic: "secret/" + cache.Key(ref.Namespace, ref.Name) + "/" + before,
		Ready: func(ctx context.Context) bool {
			data, err := s.live(ctx, ref)
			return err == nil && digest(data) != before
		},
	}}
}

func (s *Secrets) cached(ref corev1.SecretReference) map[string]string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return maps.Clone(s.values[ref])
}

func (s *Secrets) read(ref corev1.SecretReference) (map[string]string, error) {
	ctx, cancel := context.WithTimeout(s.owner, secretTimeout)
	defer cancel()
	// From verbosity 8 client-go logs response bodies, to the context's logger.
	secret, err := s.client.Secrets(ref.Namespace).Get(klog.NewContext(ctx, logr.Discard()), ref.Name, metav1.GetOptions{})
	if isGone(err) {
		s.kept.noteUnusable(ref)
	}
	if err != nil {
		return nil, err
	}
	data := make(map[string]string, len(secret.Data))
	var binary []string
	for key, value := range secret.Data {
		data[key] = string(value)
		if !utf8.Valid(value) {
			binary = append(binary, key)
		}
	}
	if len(binary) > 0 {
		slices.Sort(binary)
		s.kept.noteUnusable(ref)
		return nil, notTextError{secret: cache.Key(ref.Namespace, ref.Name), keys: binary}
	}
	if s.ttl > 0 {
		s.kept.put(ref, data)
		s.mu.Lock()
		defer s.mu.Unlock()
		s.values[ref] = data
		time.AfterFunc(s.ttl, func() {
			s.mu.Lock()
			defer s.mu.Unlock()
			delete(s.values, ref)
		})
	}
	return data, nil
}

// notTextError names the keys of a Secret whose values are not UTF-8. It holds nothing of the values.
type notTextError struct {
	secret string
	keys   []string
}

func (e notTextError) Error() string {
	noun := "key"
	if len(e.keys) > 1 {
		noun = "keys"
	}
	return fmt.Sprintf("Secret %s has bytes that are not UTF-8 under the %s %s, and CSI can send a driver only text",
		e.secret, noun, strings.Join(e.keys, ", "))
}

// Advice says what to do about it.
func (notTextError) Advice() string {
	return "Correct that Secret: remove what the driver does not need, and store the rest as text in the form that the driver documents"
}
