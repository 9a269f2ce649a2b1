-- Merges a replica's last view into Redis, which may have lost some of it. Where both have a
-- record, the later command of an operator wins. Where one lacks it, `forgotten_at` tells
-- whether that side has removed it or has never heard of it.
--include lib/fleet/backend
--include lib/fleet/gate
--export restore_clock, restore_records, restore_removals

local COMMANDED = {
  'url', 'role', 'group', 'weight', 'by_api', 'wait_until',
  'intent', 'reason', 'deadline', 'overdue', 'asleep',
}

local function last_word(backend)
  return math.max(tonumber(backend.incarnation), tonumber(backend.stamp))
end

-- Its load comes back with the leases, and what its engine says with the next reading.
local function put_back(remembered)
  for _, field in ipairs({ 'inflight', 'holding', 'peak', 'reading', 'excess', 'backlog', 'ranks' }) do
    remembered[field] = nil
  end
  remembered.state = remembered.state == 'drained' and 'draining' or remembered.state
  save_backend(with_defaults(remembered), 'restore')
end

local function restore_clock(version, known_gate)
  redis.call('HSET', key('meta'), 'version', math.max(meta('version'), version))
  if known_gate.stamp > meta('gate_stamp') then
    set_gate(known_gate.state, known_gate.mode, known_gate.stamp)
  end
end

local function restore_records(records)
  local forgotten_at = meta('forgotten_at')
  for address, remembered in pairs(records) do
    local stored = read_backend(address)
    if not stored and last_word(remembered) > forgotten_at then
      put_back(remembered)
    elseif stored and is_another_pod(stored, remembered.pod_uid) then
      if tonumber(remembered.incarnation) > tonumber(stored.incarnation) then
        unlist(address)
        put_back(remembered)
      end
    elseif stored and tonumber(remembered.stamp) > tonumber(stored.stamp) then
      for _, field in ipairs(COMMANDED) do
        stored[field] = remembered[field] or stored[field]
      end
      stored.stamp = remembered.stamp
      save_backend(stored, 'restore')
    end
  end
end

local function restore_removals(is_known, forgotten_at)
  for _, address in ipairs(forgotten_at > 0 and redis.call('ZRANGE', key('backends'), 0, -1) or NONE) do
    local stored = not is_known[address] and read_backend(address)
    if stored and last_word(stored) < forgotten_at and stored.by_api == '1' then
      stored.by_api = '0'
      save_backend(stored, 'taint')
    end
  end
  redis.call('HSET', key('meta'), 'forgotten_at', math.max(meta('forgotten_at'), forgotten_at))
end
