-- Keeps the caller alive and checks its leases. Outside a recovery window it also returns the
-- load of dead replicas, drains the backends that no live replica declares any more, and marks
-- the drains whose timeout has passed. Room that any change has made goes to the queue.
--
-- Input:  ttl, description  as for join
--         config            the FleetConfig of the caller's flags, as JSON text
--         version, applied_version  of the caller's view
--         held              the ids of the caller's leases
--         pending           ids whose reservation the caller has yet to hear of
-- Result: {1 if the leases match, replicas reclaimed, 1 if it has left work to the next,
--          the view's changes (see lib/fleet/view.lua)}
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

-- Returns those that are gone now, and whether there is more to do.
local function reclaim_dead_replicas()
  local reclaimed, has_dropped = {}, false
  for _, id in ipairs(redis.call('SMEMBERS', key('replicas'))) do
    if redis.call('EXISTS', key('replica', id)) == 0 then
      local has_much = redis.call('HLEN', key('leases', id)) + redis.call('HLEN', key('waiting', id)) > DROPS_AT_ONCE / 10
      if (has_much and has_dropped) or not deregister(id, DROPS_AT_ONCE) then
        return reclaimed, true
      end
      publish({ event = 'reclaim', replica = id })
      reclaimed[#reclaimed + 1], has_dropped = id, has_dropped or has_much
    end
  end
  return reclaimed, false
end

local REVIEWED = { 'by_flags', 'state', 'inflight', 'deadline', 'overdue' }
local IS_SETTLING = { draining = true, drained = true, tainted = true }

local function review(address, is_declared_by_flags)
  local seen = glance_at(address, REVIEWED)
  if seen.by_flags == '1' and not is_declared_by_flags then
    local backend = read_backend(address)
    backend.by_flags = '0'
    save_backend(backend, is_declared(backend) and 'update' or 'taint')
  elseif IS_SETTLING[seen.state] and (seen.state == 'drained') ~= (seen.inflight == '0') then
    settle(read_backend(address))
  end
  if (seen.deadline or '0') ~= '0' and seen.overdue == '0' and seen.state ~= 'removed' then
    local backend = microseconds() >= 1000 * seen.deadline and read_backend(address)
    if backend and backend.state ~= 'removed' then
      backend.overdue = '1'
      save_backend(backend, 'overdue')
    else
      request_review()
    end
  end
end

local function review_backends()
  local declared = {}
  for _, id in ipairs(redis.call('SMEMBERS', key('replicas'))) do
    for _, address in ipairs(redis.call('SMEMBERS', key('declared', id))) do
      declared[address] = true
    end
  end
  change_some(redis.call('ZRANGE', key('backends'), 0, -1), function(address)
    review(address, declared[address])
  end)
  if may_save() then
    review_selections(declared)
  end
  if not may_save() then
    request_review()
    redis.call('HSET', key('meta'), 'sweep_after', 0)
  end
end

beat(ttl, description)
redis.call('HSET', key('seen'), replica, version)

local reclaimed, has_more = {}, false
if not is_recovering() and now() >= meta('sweep_after') then
  -- One sweep serves all replicas, so their number does not multiply its cost.
  is_uncertain, reclaimed, has_more = false, reclaim_dead_replicas()
  redis.call('HSET', key('meta'), 'sweep_after', has_more and 0 or now() + math.floor(ttl / 12))
  redis.call('HDEL', key('meta'), 'uncertain')
  adopt_config(input.config, false)
  update_ordering()
  reopen_orphaned_gate()
  if redis.call('HDEL', key('meta'), 'review') == 1 then
    review_backends()
  end
  if not has_more then -- or slots would go to a dead replica's waiters
    admit()
  end
else
  update_ordering()
  if is_unsettled then
    admit()
  end
end
if may_save() and meta('pods_lag') == 1 then
  follow_selections()
end
has_more = has_more or not may_save()
return { has_same_leases() and 1 or 0, reclaimed, has_more and 1 or 0, view_since(version, input.applied_version) }
