-- What a replica needs to bring its view up to date.
--include lib/clock

local function applied_version()
  return tonumber(redis.call('HGET', key('config'), 'version')) or 0
end

local RECORDS_AT_ONCE = 100

-- The records of the first of these addresses, each with its `load`; and the other addresses.
local function records_of(addresses)
  local records, others = {}, {}
  for i, address in ipairs(addresses) do
    local role = i <= RECORDS_AT_ONCE and redis.call('HGET', key('backend', address), 'role')
    if role then
      local record = redis.call('HGETALL', key('backend', address))
      table.insert(record, 'load')
      table.insert(record, tonumber(redis.call('ZSCORE', key('load', role), address)) or 0)
      records[#records + 1] = record
    elseif i > RECORDS_AT_ONCE then
      others[#others + 1] = address
    end
  end
  return records, others
end

-- Returns {version, forgotten_at, complete, {records, others}, replicas, gate, rules, ordered, applied}.
-- The records are those that changed after `version`, or all (complete = 1) if any was deleted since.
local function view_since(version, known_applied)
  local complete = version == 0 or meta('forgotten_at') > version
  local changed = redis.call('ZRANGEBYSCORE', key('backends'), complete and '-inf' or '(' .. version, '+inf')
  local replicas = redis.call('SMEMBERS', key('replicas'))
  local gate_fields = redis.call('HMGET', key('meta'), 'gate', 'gate_mode', 'gate_stamp')
  return {
    meta('version'), meta('forgotten_at'), complete and 1 or 0, { records_of(changed) }, replicas, gate_fields,
    redis.call('HGET', key('meta'), 'rules'), is_ordered,
    applied_version() > known_applied and redis.call('HGETALL', key('config')),
  }
end
