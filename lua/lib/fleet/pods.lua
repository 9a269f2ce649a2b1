-- Makes the backend records follow the selections. Of a backend that the flags or the API
-- declare too, only the pod's own fields are written.
local backends, selections, util = require('fleet/backends'), require('fleet/selections'), require('util')

local GLANCED = {
  'address', 'role', 'group', 'by_flags', 'by_api',
  'by_kubernetes', 'pod', 'pod_uid', 'pod_problem', 'pod_selection', 'pod_seen',
}
-- An operator's command is about the pod: it moves with it, and does not stay with the address.
local MOVED_WITH_A_POD = { 'intent', 'reason', 'stamp', 'weight' }

local pods = {}

-- Returns whether that has changed the record.
local function copy_facts(pod, backend)
  local facts = { by_kubernetes = '1', pod = pod.name, pod_uid = pod.uid, pod_problem = pod.problem }
  facts.pod_selection = pod.selection
  if not backends.is_declared_by_hand(backend) then
    facts.role, facts.group = pod.role, pod.group
  end
  local has_changed = false
  for field, value in pairs(facts) do
    has_changed, backend[field] = has_changed or backend[field] ~= value, value
  end
  return has_changed
end

local function write_pod(tx, backend, pod, version, event)
  copy_facts(pod, backend)
  backend.pod_seen = version
  backends.save(tx, backend, event)
end

local function add_pod(tx, pod, version, at_old_address)
  local backend = backends.new(tx, pod.address, 'http://' .. pod.address, pod.role)
  for field, value in pairs(at_old_address or util.NONE) do
    backend[field] = value
  end
  backends.unlist(tx, pod.address) -- or it would start with the load of the pod before it
  write_pod(tx, backend, pod, version, 'add')
end

-- pod_uid stays, so that the next pod on this address is known to be another.
local function undeclare_pod(tx, backend)
  backend.by_kubernetes, backend.pod_problem = '0', ''
  backend.pod = backends.is_declared(backend) and '' or backend.pod
  backends.save(tx, backend, backends.is_declared(backend) and 'update' or 'taint')
end

-- Sets `pods_lag` if the script runs out of time, and heartbeats go on from there.
-- `declared`, if given, has the names of the selections that live replicas still have.
function pods.follow(tx, declared)
  for _, name in ipairs(declared and redis.call('HKEYS', tx:key('selections')) or util.NONE) do
    if not declared[name] then
      redis.call('HDEL', tx:key('selections'), name)
    end
  end
  local versions, claims, waiting = selections.claims(tx)

  -- After Redis has lost state, a restored record may know more than the reports so far.
  local function is_ahead(backend)
    local version = versions[backend.pod_selection]
    if version then
      return selections.is_older(version, backend.pod_seen)
    end
    return not declared or declared[backend.pod_selection]
  end

  local leaving = {}
  for _, address in ipairs(backends.addresses(tx)) do
    local backend = backends.glance(tx, address, GLANCED)
    local is_pod = backend.by_kubernetes == '1'
    local pod = claims[address] or (is_pod and waiting[backend.pod_uid .. backend.role])
    if is_pod and is_ahead(backend) then
      claims[address] = nil
    elseif pod and not backends.is_another_pod(backend, pod.uid) then
      claims[address] = nil
      if tx:has_time() and copy_facts(pod, backend) then
        write_pod(tx, backends.read(tx, address), pod, versions[pod.selection], 'pod')
      end
    elseif is_pod then
      leaving[backend.pod_uid .. backend.role] = backends.glance(tx, address, MOVED_WITH_A_POD)
      if not pod and tx:has_time() then
        undeclare_pod(tx, backends.read(tx, address))
      end
    end
  end
  for _, pod in pairs(claims) do
    local at_old_address = leaving[pod.uid .. pod.role]
    local is_commanded = at_old_address and at_old_address.stamp ~= '0'
    if is_commanded or tx:has_time() then -- a later script would not find the old record
      add_pod(tx, pod, versions[pod.selection], at_old_address)
    end
  end
  tx:set('pods_lag', tx:has_time() and 0 or 1)
end

-- Returns the newest version known afterwards, and whether the pods may have changed.
local function take_report(tx, report)
  local stored, is_older = selections.read(tx, report.name) or { version = '' }, selections.is_older
  if stored.pods == report.pods and not is_older(report.version, stored.version) then
    selections.store(tx, report)
    return report.version, false
  end

  local newest, ahead = stored.version, {}
  for _, address in ipairs(backends.addresses(tx)) do
    local known = backends.glance(tx, address, { 'by_kubernetes', 'pod_selection', 'pod_seen' })
    if known.by_kubernetes == '1' and known.pod_selection == report.name and is_older(report.version, known.pod_seen) then
      ahead[#ahead + 1], newest = address, is_older(newest, known.pod_seen) and known.pod_seen or newest
    end
  end
  -- A list that began later and yet has a lower version comes from a restored or rebuilt cluster.
  if is_older(report.version, newest) and report.outdates ~= newest then
    return newest, false
  end
  for _, address in ipairs(ahead) do
    redis.call('HSET', tx:key('backend', address), 'pod_seen', report.version)
    redis.call('ZADD', tx:key('backends'), tx:next_version(), address)
  end
  selections.store(tx, report)
  return report.version, true
end

-- Takes a replica's reports on its selections, and returns the newest version known of each. One that
-- is older is dropped, so a replica with a stale watch undoes nothing. A report has a name and, once listed:
--   version, pods  as in selections.lua
--   outdates       the newest version that the replica had heard of before it began its list
function pods.take_reports(tx, reports)
  local newest, has_news = {}, false
  for i, report in ipairs(reports) do
    redis.call('SADD', tx:key('declared', tx.replica), report.name)
    local version, is_news = '', false
    if report.pods then
      version, is_news = take_report(tx, report)
    end
    newest[i], has_news = version, has_news or is_news
  end
  if has_news then
    pods.follow(tx)
  end
  return newest
end

return pods
