-- Registers a replica's new connection, and puts back whatever Redis lost or missed meanwhile.
-- From then on, calls from the replica's older connections are refused. Its waiters queue anew.
--
-- Input:  steps  each has its name in `step`; proxy/store/joining.py has their order. One that is
--                `is_final` does all that the same steps before it have had no time for.
-- Result: that of the last step
local backends, config, pods = require('fleet/backends'), require('fleet/config'), require('fleet/pods')
local recovery, restore, view = require('fleet/recovery'), require('fleet/restore'), require('fleet/view')
local format, leases, util = require('format'), require('queue/leases'), require('util')

local steps = {}

-- ttl: milliseconds until it counts as dead      description: text for people
-- flags: its fleet-wide flags, as JSON text      file: the hash of its --config, if any
-- config: the flags' FleetConfig as it last read it, or its own, as JSON text
-- applied: the Applied that it knows, of which the later version wins      version, gate: of its view
function steps.register(tx, given)
  format.upgrade(tx)
  redis.call('HSET', tx:key('generations'), tx.replica, tx.generation)
  redis.call('SADD', tx:key('replicas'), tx.replica)
  redis.call('HSET', tx:key('flags'), tx.replica, given.flags)
  if given.file ~= '' then
    redis.call('HSET', tx:key('files'), tx.replica, given.file)
  end
  recovery.note_heartbeat(tx, given.ttl, given.description)
  if given.version > tx:number('version') then
    recovery.start(tx, given.ttl)
    tx:set('version', given.version)
  end
  config.adopt_flags(tx, given.config, given.version == 0)
  if given.applied.version > view.applied_version(tx) then
    config.apply(tx, given.applied, 'from replica ' .. tx.replica)
  end
  if given.gate.stamp > tx:number('gate_stamp') then
    require('fleet/gate').set(tx, given.gate.state, given.gate.mode, given.gate.stamp)
  end
end

function steps.restore_record(tx, given)
  restore.record(tx, given.record)
end

function steps.restore_removals(tx, given)
  restore.removals(tx, given.known, given.forgotten_at)
end

-- From its flags. A tombstone stays one, so a starting replica does not bring back what an operator removed.
function steps.declare(tx, given)
  redis.call('SADD', tx:key('declared', tx.replica), given.address)
  local backend = backends.read(tx, given.address) or backends.new(tx, given.address, given.url, given.role)
  local has_changed = backend.by_flags == '0'
  for _, field in ipairs(backend.by_api == '0' and { 'url', 'role', 'group', 'weight' } or util.NONE) do
    has_changed, backend[field] = has_changed or backend[field] ~= tostring(given[field]), tostring(given[field])
  end
  if has_changed then
    backend.by_flags = '1'
    backends.save(tx, backend, 'add')
  end
end

function steps.report_pods(tx, given)
  pods.take_reports(tx, given.reports)
end

function steps.follow_pods(tx)
  if tx:number('pods_lag') == 1 then
    pods.follow(tx)
  end
end

-- Or a backend that came up during an outage would get no requests until its next probe.
function steps.vouch(tx, given)
  local backend = backends.glance(tx, given.address, { 'health' }).health ~= 'up' and backends.read_member(tx, given.address)
  if backend and not backends.is_another_pod(backend, given.pod_uid) then
    backend.health, backend.models = 'up', given.models
    backends.save(tx, backend, 'health')
  end
end

function steps.drop_waiters(tx)
  require('queue/waiters').drop_all(tx, tx.replica)
end

function steps.put_lease(tx, given)
  leases.put(tx, tx.replica, given.id, given.lease)
end

function steps.drop_leases(tx, given)
  leases.drop_all(tx, tx.replica, util.set_of(given.spared))
end

function steps.read_view(tx, given)
  tx:set('review', 1)
  return view.since(tx, given.version, given.applied_version)
end

return require('transaction').run_unfenced(function(tx, input)
  local registered, result = tonumber(redis.call('HGET', tx:key('generations'), tx.replica)) or 0, format.refusal(tx)
  local is_first = input.steps[1].step == 'register'
  if result or (is_first and tx.generation <= registered) or (not is_first and tx.generation ~= registered) then
    return result or redis.error_reply('FENCED this replica has a newer connection')
  end
  for _, given in ipairs(input.steps) do
    tx.time_left = given.is_final and math.huge or tx.time_left
    result = steps[given.step](tx, given)
  end
  return result
end)
