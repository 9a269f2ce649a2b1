-- Keeps the caller alive and checks its leases. Outside a recovery window it also returns the
-- load of dead replicas, drains the backends that no live replica declares any more, and marks
-- the drains whose timeout has passed. Room that any change has made goes to the queue.
--
-- Input:  ttl, description  as for join
--         config            the FleetConfig of the caller's flags, as JSON text
--         version, applied_version  of the caller's view
--         held              the ids of the caller's leases
--         pending           ids whose reservation the caller has yet to hear of
-- Result: {1 if the leases match, replicas reclaimed, the view's changes (see lib/fleet/view.lua)}
--include lib/fence
--include lib/queue/admit
--include lib/fleet/adopt
--include lib/fleet/deregister
--include lib/fleet/gate
--include lib/fleet/pods
--include lib/fleet/view
--include lib/queue/ordering

local ttl, description, version = input.ttl, input.description, input.version
local held, pending = input.held, set_of(input.pending)

local function has_same_leases()
  local is_held, matches = set_of(held), 0
  for _, id in ipairs(redis.call('HKEYS', key('leases', replica))) do
    if not (is_held[id] or pending[id]) then
      return false
    end
    matches = matches + (is_held[id] and 1 or 0)
  end
  return matches == #held
end

local function reclaim_dead_replicas()
  local reclaimed = {}
  for _, id in ipairs(redis.call('SMEMBERS', key('replicas'))) do
    if redis.call('EXISTS', key('replica', id)) == 0 then
      deregister(id)
      publish({ event = 'reclaim', replica = id })
      reclaimed[#reclaimed + 1] = id
    end
  end
  return reclaimed
end

local function watch_deadline(backend)
  if now() >= tonumber(backend.deadline) then
    backend.overdue = '1'
    save_backend(backend, 'overdue')
  else
    request_review()
  end
end

local function review_backends()
  local declared = {}
  for _, id in ipairs(redis.call('SMEMBERS', key('replicas'))) do
    for _, address in ipairs(redis.call('SMEMBERS', key('declared', id))) do
      declared[address] = true
    end
  end
  for _, backend in ipairs(all_backends()) do
    if backend.by_flags == '1' and not declared[backend.address] then
      backend.by_flags = '0'
      save_backend(backend, is_declared(backend) and 'update' or 'taint')
    else
      settle(backend)
    end
    if backend.deadline ~= '0' and backend.overdue == '0' and backend.state ~= 'removed' then
      watch_deadline(backend)
    end
  end
  review_selections(declared)
end

beat(ttl, description)
redis.call('HSET', key('seen'), replica, version)

local reclaimed = {}
if not is_recovering() and now() >= meta('sweep_after') then
  -- One sweep serves all replicas, so their number does not multiply its cost.
  redis.call('HSET', key('meta'), 'sweep_after', now() + math.floor(ttl / 12))
  redis.call('HDEL', key('meta'), 'uncertain')
  is_uncertain, reclaimed = false, reclaim_dead_replicas()
  adopt_config(input.config, false)
  update_ordering()
  reopen_orphaned_gate()
  if redis.call('HDEL', key('meta'), 'review') == 1 then
    review_backends()
  end
  admit()
else
  update_ordering()
  if is_unsettled then
    admit()
  end
end
return { has_same_leases() and 1 or 0, reclaimed, view_since(version, input.applied_version) }
