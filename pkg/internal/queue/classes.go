package queue

import "slices"

// classes holds the keys that are ready, by class, and shares out the workers. A class gets one more
// only while it has fewer than are free. So one alone has half, and however many hang, some are left for the next.
// The zero value is empty. It is not safe for concurrent use.
type classes[K comparable] struct {
	byName map[string]*class[K]
	// order has those with a key that is ready, in the order of their turns.
	order []*class[K]
	ready int
}

type class[K comparable] struct {
	ready   Rotation[K]
	running int
}

func (cs *classes[K]) push(name, group string, key K) {
	if cs.byName == nil {
		cs.byName = map[string]*class[K]{}
	}
	c := cs.byName[name]
	if c == nil {
		c = &class[K]{}
		cs.byName[name] = c
	}
	if c.ready.Len() == 0 {
		cs.order = append(cs.order, c)
	}
	c.ready.Push(group, key)
	cs.ready++
}

// take returns the next key of a class that has fewer than limit running. Done must follow.
func (cs *classes[K]) take(limit int) (key K, found bool) {
	i := slices.IndexFunc(cs.order, func(c *class[K]) bool { return c.running < limit })
	if i < 0 {
		return key, false
	}
	c := cs.order[i]
	cs.order = slices.Delete(cs.order, i, i+1)
	key = c.ready.Pop()
	c.running++
	cs.ready--
	if c.ready.Len() > 0 {
		cs.order = append(cs.order, c)
	}
	return key, true
}

func (cs *classes[K]) done(name string) {
	c := cs.byName[name]
	c.running--
	if c.running == 0 && c.ready.Len() == 0 {
		delete(cs.byName, name)
	}
}
