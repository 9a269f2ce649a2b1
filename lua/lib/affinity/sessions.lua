-- Where a session was last, and where the reply to a client's own request id came from.
-- An entry is: when it expires, the decoder, and the prefiller if there was one.
--include lib/clock
--include lib/affinity/recent
--include lib/config

local function recall_from(name, id)
  local expires, decode, prefill =
    string.match(read_recent(name, { id })[1] or '0 - ', '(%d+) (%S+) (%S*)')
  if tonumber(expires) > now() then
    return { decode = decode, prefill = prefill ~= '' and prefill or nil }
  end
end

-- Fills in the backends that a demand wants to stay with.
local function recall(demand)
  demand.wanted = demand.session and recall_from('sessions', demand.session)
    or demand.follows and recall_from('replies', demand.follows)
    or demand.wanted
    or {}
end

local function bind(demand, lease)
  for name, id in pairs({ sessions = demand.session, replies = demand.reply }) do
    local prefill = lease.prefill and lease.prefill.backend or demand.wanted.prefill or ''
    local entry = whole(now() + rules.session_ttl) .. ' ' .. lease.decode.backend .. ' ' .. prefill
    write_recent(name, { id, entry }, rules.max_sessions)
  end
end
